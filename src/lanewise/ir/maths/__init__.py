"""Real functions of f32 and f64 values, built from the IR with no library call, and a branch only for rare inputs."""
