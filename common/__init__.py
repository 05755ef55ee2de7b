"""Argument checks, devices, the archive format and flattened spaces. Imports no other recallrl package."""
