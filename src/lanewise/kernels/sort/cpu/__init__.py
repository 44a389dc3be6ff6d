"""The sort family on a CPU."""
