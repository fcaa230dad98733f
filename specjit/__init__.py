"""A specialization cache for JAX: `jax.jit`, but bounded, explainable, persistent and tolerant.

PYTEST_DONT_REWRITE: under `pytest --specjit`, a worker imports this before pytest could.
"""

# Every child process of `specjit run` imports this, so it imports next to nothing.
import importlib as _importlib
import sys as _sys


class _GoneModules:
    """Finds the private modules that the pickles of the first two releases name."""

    FOLDERS = "api base compile errors front jax lax observe shapes strategies testing tracing"

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name.startswith("specjit._") and name[9:].partition(".")[0] in self.FOLDERS.split():
            return _importlib.import_module("specjit._released_pickles").spec_for(name)
        return None


_sys.meta_path.insert(0, _GoneModules())  # type: ignore[arg-type]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from specjit._public import *  # noqa: F403
else:
    del TYPE_CHECKING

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
        _importlib.import_module("specjit._ground.jax_api.context")
