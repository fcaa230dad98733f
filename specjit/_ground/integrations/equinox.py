"""Equinox's modules flatten into their attributes."""

from collections.abc import Set

from specjit._ground.integrations import Integration
from specjit._ground.origins import package_of


def _tree_attributes(node: object) -> Set[str] | None:
    bases = ((package_of(base), base.__name__) for base in type(node).__mro__)
    is_module = ("equinox", "Module") in bases
    return object.__getattribute__(node, "__dict__").keys() if is_module else None


INTEGRATION = Integration(
    is_pure=True,
    tests_types_safely=True,
    # Outside its layers, it sorts arrays from other leaves.
    takes_tracers_for_numbers=lambda module: module.startswith("equinox.nn"),
    has_orderless_sets=True,
    caches=[
        "equinox._module._module._abstract_module_registry",
        "equinox._module._module._currently_initialising",
        "equinox._module._module._has_dataclass_init",
        "equinox._module._module._module_info",
        "equinox._module._module._transform_types",
    ],
    ignores_values=[("equinox._jit", "_call")],
    environment_prefixes=["EQX_"],
    tree_attributes=_tree_attributes,
)
