"""Hyperparameter search over cores and settings, with Optuna."""
