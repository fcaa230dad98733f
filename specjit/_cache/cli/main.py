"""The `specjit` command. It imports JAX only for the commands that need it at once."""

import sys
from collections.abc import Sequence

from specjit._cache.cli import run


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return run.main(arguments[1:])
    from specjit._cache.cli import store

    return store.main(arguments)
