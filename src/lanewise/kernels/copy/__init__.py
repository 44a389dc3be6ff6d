"""Maps, in which no element depends on another: operands in their own layouts, a formula, and outputs in theirs."""
