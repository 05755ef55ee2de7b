"""Fused forward and backward passes for the operations in `ops`, and the switch that disables them."""

from recallrl.acceleration.backends import disabled, is_enabled, set_enabled

__all__ = ["disabled", "is_enabled", "set_enabled"]
