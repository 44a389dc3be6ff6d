"""A GPU's sorts of rows that a thread block can hold, and the merges and buckets that join such rows."""
