"""The map family: operands with their own layouts, a formula, and outputs with theirs."""
