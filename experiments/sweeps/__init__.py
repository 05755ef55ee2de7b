"""Sweeps: planning, execution and reuse of many runs."""
