"""A specialization cache for JAX: `jax.jit`, but bounded, explainable, persistent and tolerant."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from specjit._released_pickles import GoneModules as _GoneModules

_sys.meta_path.insert(0, _GoneModules())

if _typing.TYPE_CHECKING:
    from specjit._public import *  # noqa: F403
else:
    # Names come at their first use, since `specjit run` must leave importing JAX to the program.
    def __getattr__(name):
        if not name.startswith("_") or name == "__all__":
            _importlib.import_module("jax")  # First, as `specjit run` comes back here after it.
            public = _importlib.import_module("specjit._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'specjit' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), *filter(lambda name: name.startswith("_"), globals())]

    if "jax" in _sys.modules:  # Our settings are in JAX's keys, and should precede its traces.
        __getattr__("__all__")
