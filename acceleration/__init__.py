"""Optimisations that preserve the results of torch code: function capture, numba helpers and the thread pool."""
