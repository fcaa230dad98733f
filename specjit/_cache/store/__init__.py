"""What is kept on disk: executables, the signature file, and the byte store under them."""
