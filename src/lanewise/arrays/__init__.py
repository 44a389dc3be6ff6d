"""One adapter per framework: the view of an array, a new array, the current stream."""
