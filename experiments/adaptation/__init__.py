"""Online adaptation: agents evaluated on streams with regime switches."""
