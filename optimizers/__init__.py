"""Muon, and the clipped gradient step."""
