"""A call's arguments, and the signature that selects its specialization."""
