"""Makes more Python traceable: literals, guards, loops, branches, lengths and masks."""
