"""SciPy's numerical packages are pure. Its BLAS and LAPACK routines name modules of their own."""

from specjit._ground.integrations import Integration

_PURE = "_lib fft integrate interpolate linalg ndimage optimize signal sparse spatial special stats"

INTEGRATION = Integration(
    sorts_its_arrays=True,
    is_pure=True,
    only_calls_functions=True,
    has_stateful_objects=True,
    takes_tracers_for_numbers=lambda module: False,
    has_orderless_sets=True,
    pure_native=["fblas", "flapack", *(f"scipy.{package}" for package in _PURE.split())],
)
