"""One trial trace: concretizing, auditing and undoing it."""
