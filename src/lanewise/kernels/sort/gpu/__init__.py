"""The sort family on a GPU."""
