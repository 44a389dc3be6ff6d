"""Maps on a CPU. `kernel` says how they run."""
