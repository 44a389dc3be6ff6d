"""Memory-bound tensor kernels at the speed of a copy, on any shape."""
