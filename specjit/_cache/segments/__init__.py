"""The fallback: Python runs the function, and its stretches of array code are compiled."""
