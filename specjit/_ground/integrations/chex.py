"""Chex only checks what it is given. A dataclass in `__main__` is registered when first used."""

import sys

from specjit._ground.integrations import Integration

_MODULE, _REGISTER = "chex._src.dataclass", "register_dataclass_type_with_jax_tree_util"


def _register_class(cls: type) -> None:
    if getattr(vars(cls).get("__setstate__"), "__module__", None) == _MODULE:
        getattr(sys.modules[_MODULE], _REGISTER)(cls)


INTEGRATION = Integration(
    is_pure=True,
    has_orderless_sets=True,
    caches=[f"{_MODULE}.{_REGISTER}"],
    register_class=_register_class,
)
