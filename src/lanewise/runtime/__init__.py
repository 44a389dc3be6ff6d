"""From a stated call to its launches: reading the operands, the cache of prepared calls, plans and shortcuts."""
