"""A GPU's sorts of rows that a group can hold, and the merges that join such rows."""
