"""Opens the pickles of the first two releases, which name private modules that are gone.

Later pickles name only `specjit` and `specjit.lax`, so this file needs no further entries.
"""

import importlib.abc
import importlib.machinery
import pkgutil
from types import ModuleType, SimpleNamespace
from typing import Any

_MOVED = {
    "find_or_create": ":Specialized._find_or_create.__func__",
    "BoundSpecialized": "._cache.api.specialized:BoundSpecialized",
    "CacheInfo": ":Specialized.CacheInfo",
    **{name: f".lax:{name}" for name in ("LaxWrapper", "lax_wrapper")},
    **{name: f"._ground.jax_api.trees:{name}" for name in ("flatten", "broadcast")},
    "jit": "._ground.jax_api.stages:jit",
}
"""Any other name is found in `specjit` itself."""


class _Settings(dict[str, Any]):
    """Becomes the decorator's keyword options."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = vars(state["options"])
        kept = "maxsize", "auto", "fallback", "persist", "generated", "out_shardings"
        self.update({name: options[name] for name in kept}, **options["jit_options"])
        self.update({name: state[name] for name in ("static", "in_shardings", "buckets")})
        self.update(donate_argnums=state["donate"], dynamic=state.get("dynamic", False))
        self.update(ignore=options.get("ignored", ()))


def _along(function: Any, axes: object, tree: object, option: str) -> object:
    leaves, structure = _find("flatten")(tree)
    return structure.unflatten(map(function, leaves, _find("broadcast")(axes, tree, option)))


def _find(name: str) -> Any:
    if name.endswith("Error"):
        return pkgutil.resolve_name("specjit:SpecjitError")._named(name)
    stand_in = {"Settings": _Settings, "Options": SimpleNamespace, "_along": _along}.get(name)
    return stand_in or pkgutil.resolve_name("specjit" + _MOVED.get(name, f":{name}"))


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find


def spec_for(name: str) -> importlib.machinery.ModuleSpec:
    return importlib.machinery.ModuleSpec(name, _Loader(), is_package=True)
