"""Libraries that do one of our jobs alone, as rivals. Each is loaded only when it is timed."""
