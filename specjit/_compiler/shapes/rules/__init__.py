"""The rules, a file for each family of primitives. Importing one adds it to the table."""

from specjit._compiler.shapes.rules import (  # noqa: F401
    calls,
    elementwise,
    indexing,
    linalg,
    movement,
    random,
    reductions,
    selections,
    windows,
)
