"""Drawing a token from each row of logits. The same two kernels serve a GPU and a CPU."""
