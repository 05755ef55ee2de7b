"""The built-in tasks, each implemented for a batch of rows."""
