"""The hand-written kernels, one family to a file."""
