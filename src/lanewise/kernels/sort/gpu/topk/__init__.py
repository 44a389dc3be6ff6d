"""A GPU's top-k of rows that no thread block can hold."""
