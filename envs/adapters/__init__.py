"""Adapters from other libraries' environments."""
