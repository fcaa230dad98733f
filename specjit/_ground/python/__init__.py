"""What specjit assumes of CPython: bytecode, dict counters and interrupts."""
