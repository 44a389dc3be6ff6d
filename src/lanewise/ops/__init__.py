"""The operations: check, state the formula, look up or make a plan, launch."""
