"""SciPy's numerical packages are pure. Its BLAS and LAPACK routines name modules of their own."""

from typing import Any

from specjit._ground.integrations import Integration

_PURE = "_lib fft integrate interpolate linalg ndimage optimize signal sparse spatial special stats"


def _sorted_entries(matrix: Any) -> object:
    entries = matrix.copy().tocoo()
    entries.sum_duplicates()
    arrays = entries.data, *entries.coords
    return entries.shape, entries.dtype, [array.tobytes() for array in arrays]


INTEGRATION = Integration(
    canonicalizer=lambda cls: _sorted_entries if hasattr(cls, "sum_duplicates") else None,
    is_pure=True,
    only_calls_functions=True,
    has_stateful_objects=True,
    takes_tracers_for_numbers=lambda module: False,
    has_orderless_sets=True,
    pure_native=["fblas", "flapack", *(f"scipy.{package}" for package in _PURE.split())],
)
