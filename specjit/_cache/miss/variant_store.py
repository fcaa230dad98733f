"""The store of a specialized function, which may have several programs for one signature."""

from collections.abc import Collection
from typing import Any

from specjit._cache.miss.persistence import PersistentStore
from specjit._cache.store.executable_cache import Stored
from specjit._compiler.trace.trace import ProgramSpec
from specjit._compiler.trace.variants import literal_values, variant_of
from specjit._ground.objects.fingerprint import digest


class VariantStore(PersistentStore):
    def _variant(self, spec: ProgramSpec) -> object:
        values = digest(literal_values(self._call, spec.literals))
        return *variant_of(spec), values, digest(repr(spec.kinds.hosts))

    def _is_wanted(self, variant: Any, held: Collection[object]) -> bool:
        literals, decisions, values, _ = variant
        is_new = (tuple(literals), tuple(decisions)) not in held
        return is_new and values == digest(literal_values(self._call, literals))

    def _usable(self, found: list[Stored], held: Collection[object]) -> list[Stored]:
        specs = ((each, each.spec.for_kinds_of(self._call)) for each in found)
        fitting = {variant_of(it): each._replace(spec=it) for each, it in specs if it}
        return [each for variant, each in fitting.items() if variant not in held]

    def _label(self, spec: ProgramSpec) -> str:
        return digest(variant_of(spec), spec.lifted)
