"""Every rule that chooses a setting, as pure functions."""
