"""Each private name of JAX's belongs to a feature, which switches off if the name is gone."""

import pkgutil
import re
from typing import Any, NoReturn

import jax

from specjit._ground.errors import CacheWarning, FallbackWarning, SpecjitError, warn


class _Missing:
    """Takes the place of a name that is gone. It can be a base class, and matches no value."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise SpecjitError(f"This needs a private API that jax {jax.__version__} lacks.")


class Feature:
    def __init__(self, consequence: str, category: type[Warning]) -> None:
        self._consequence, self._category = consequence, category
        self._problem = ""
        self._warned = False

    def need(self, name: str, otherwise: object = _Missing) -> Any:
        """Look up `module:attribute`, where a module that starts with a dot is in `jax._src`."""
        name = f"jax._src{name}" if name.startswith(".") else name
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            self.switch_off(f"lacks the private API {name.replace(':', '.')}")
            return otherwise

    def place(self, name: str) -> tuple[Any, str]:
        """What holds `module:attribute`, and under which name, for a `Patch`."""
        self.need(name)
        owner, attribute = re.split(r"[:.](?=\w+$)", name)
        return self.need(owner), attribute

    def switch_off(self, problem: str) -> None:
        self._problem = self._problem or problem

    def is_on(self) -> bool:
        """Ask when about to use the feature. The first no comes with a warning."""
        if self._problem and not self._warned:
            self._warned = True
            warn(
                f"jax {jax.__version__} {self._problem}, so {self._consequence}. "
                "Upgrade specjit, or install an older jax.",
                self._category,
            )
        return not self._problem


COMPILING = Feature("specialized functions run as plain Python", FallbackWarning)
FAST_PATH = Feature("cached calls go through Python, which is slower", RuntimeWarning)
GUARDS = Feature("functions that branch on arrays run eagerly", FallbackWarning)
LOOPS = Feature("loops and branches on arrays run behind guards", FallbackWarning)
LIFTING = Feature("arrays on objects and in globals stay constants", RuntimeWarning)
PADDING = Feature("masks run eagerly, and each length compiles", FallbackWarning)
MASKS = Feature("functions that select with a mask run eagerly", FallbackWarning)
PERSISTENCE = Feature("executables are not stored", CacheWarning)
INTERCEPTION = Feature("jax.jit functions are not stored", CacheWarning)
DIAGNOSTICS = Feature("some error messages say less", RuntimeWarning)
