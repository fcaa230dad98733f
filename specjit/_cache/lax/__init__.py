"""Control flow that keeps its programs, and runs in Python what cannot be traced."""
