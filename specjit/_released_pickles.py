"""Opens the pickles of the first two releases, which name private modules that are gone.

Later pickles name only `specjit` and `specjit.lax`, so this file needs no further entries.
"""

import importlib.abc
import importlib.machinery
import pkgutil
from types import ModuleType, SimpleNamespace
from typing import Any

_GONE = {"_base", "_front", "_strategies"}
_GONE |= {"_api", "_compile", "_errors", "_lax", "_observe", "_shapes", "_tracing"}


class _Settings(dict[str, Any]):
    """Becomes the decorator's keyword options."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = vars(state["options"])
        kept = "maxsize", "auto", "fallback", "persist", "generated", "out_shardings"
        self.update({name: options[name] for name in kept}, **options["jit_options"])
        self.update({name: state[name] for name in ("static", "in_shardings", "buckets")})
        self.update(donate_argnums=state["donate"], dynamic=state.get("dynamic", False))
        self.update(ignore=options.get("ignored", ()))


def _find(name: str) -> Any:
    import specjit
    from specjit._cache.api.specialized import BoundSpecialized

    special = {
        "Settings": _Settings,
        "Options": SimpleNamespace,
        "find_or_create": specjit.Specialized._find_or_create.__func__,  # type: ignore[attr-defined]
        "BoundSpecialized": BoundSpecialized,
        "CacheInfo": specjit.Specialized.CacheInfo,
        "LaxWrapper": pkgutil.resolve_name("specjit.lax:LaxWrapper"),
    }
    if name.endswith("Error"):
        return specjit.SpecjitError._named(name)
    return special.get(name) or getattr(specjit, name)


class GoneModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        package, _, rest = name.partition(".")
        is_gone = package == "specjit" and rest.partition(".")[0] in _GONE
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_gone else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find
