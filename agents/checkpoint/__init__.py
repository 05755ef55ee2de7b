"""Saving and loading agents, the migrations of older formats, and the encoders that those formats need."""
