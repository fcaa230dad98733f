"""The ways that a signature can run, tried in order."""
