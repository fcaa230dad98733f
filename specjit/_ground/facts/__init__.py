"""Facts: what a trace read, each as a path and what was found there."""
