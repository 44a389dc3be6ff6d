"""What kernels are built of. Each piece exists once, and knows no kernel."""
