"""What is inside an object, and the keys and digests of whole values."""
