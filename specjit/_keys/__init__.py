"""Signatures, and the keys of literals and code in memory and on disk."""
