"""Real functions of f32 and f64 values, built from the IR without a branch or a library call."""
