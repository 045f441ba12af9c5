"""The buffers in which a loop keeps values for its backward pass."""
