"""The scripts beside this know nothing of specjit. Each has a constant RATE, for tests to edit."""

import contextlib
import sys
import time


@contextlib.contextmanager
def timed():
    started = time.perf_counter()
    yield
    print(f"seconds: {time.perf_counter() - started}", file=sys.stderr)
