"""What is computed at each index: tracing, the type of each step, gradients, and the maths on traced values."""
