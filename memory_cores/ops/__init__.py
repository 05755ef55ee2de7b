"""The operations of the cores. Each has a reference in torch; `dispatch` selects a kernel where one applies."""
