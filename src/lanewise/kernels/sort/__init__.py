"""The sort family: sorts, top-k and grouping."""
