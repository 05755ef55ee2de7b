"""A tracing compiler that replays a function of small CPU tensors without Python."""
