"""The options that decide how a function's specializations are built."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Options:
    maxsize: int | None
    auto: bool
    fallback: bool
    persist: bool
    generated: bool
    jit_options: dict[str, Any]
    """Those that `jax.jit` gets as they are."""
    out_shardings: Any
    keyed: Any
    """Every option that shapes a program, as plain data for keys."""
    ignored: tuple[str, ...] = ()
    has_buckets: bool = False
