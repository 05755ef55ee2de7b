"""Baselines: sb3-contrib's LSTM agent, frame stacking, and user-written policies."""
