"""From a call to its specialization. The only code on the hot path."""
