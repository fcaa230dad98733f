"""Users' pickles name the modules that our classes were in when they were written."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "specjit._base": "specjit._observe",
    "specjit._base.errors": "specjit._errors",
    "specjit._base.stats": "specjit._observe.stats",
    "specjit._front": "specjit._api",
    "specjit._front.lax_wrapper": "specjit._lax.wrapper",
    "specjit._front.settings": "specjit._api.settings",
    "specjit._front.specialized": "specjit._api.specialized",
    "specjit._strategies.bucket": "specjit._shapes.bucket",
    "specjit._strategies.options": "specjit._compile.options",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing an old name gives the module's new self."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])
