"""From a trace to a program: lower, load or compile, save."""
