"""What the code of installed libraries reads from their modules.

Fixed values are bound as soon as code that names them starts. State counts only once the trace gets
to the instruction, which is slower to watch.
"""

import builtins
import sys
from collections.abc import Sequence
from types import (
    CodeType,
    ModuleType,
)
from typing import Any

from specjit._ground import origins
from specjit._ground.facts import hazards, known_libraries
from specjit._ground.facts.definitions import Definitions
from specjit._ground.facts.facts import Role
from specjit._ground.facts.fixed_values import FixedValues
from specjit._ground.facts.reads import Reads
from specjit._ground.facts.set_order import Order, order_in
from specjit._ground.facts.sites import Chain, Site, Use, distinct_sites
from specjit._ground.facts.sources import Source, member_path
from specjit._ground.objects import kinds
from specjit._ground.objects.kinds import ABSENT
from specjit._ground.python import bytecode

_BUILTINS = vars(builtins)


def _module_path(module: Any) -> Source | None:
    name = kinds.instance_dict(module).get("__name__", "")
    is_listed = origins.is_library_module(module) and sys.modules.get(name) is module
    return Source(None, "module", name) if is_listed else None


class LibraryReads:
    def __init__(self, fixed: FixedValues, reads: Reads, definitions: Definitions) -> None:
        self._fixed, self._reads, self._definitions = fixed, reads, definitions

    def started(self, code: CodeType, namespace: dict[str, Any]) -> set[Site]:
        """Binds what the code names, and gives the sites at which it gets anything else."""
        module, uses = self._home(namespace), bytecode.own_uses(code)
        binds = not origins.is_basic(code.co_filename)
        if binds and module and isinstance(own := namespace.get(_outer_name(code)), type):
            self._fixed.add(own)
        package = str(namespace.get("__name__")).partition(".")[0]
        if binds and package not in known_libraries.ORDERLESS and order_in(code) is Order.SHOWN:
            self._reads.contents.hash_seed()
        names = {c[0] for c in uses.chains if self._resolve(namespace, module, c, binds)}
        names |= uses.rebound.intersection(code.co_names)
        if not (names or uses.imports):
            return set()
        return {
            site
            for site in distinct_sites(code)
            if site.kind == "import"
            # Equinox marks each jitted call's frame with random bytes.
            or (site.kind == "global" and site.name in names and site.chain.use is not Use.MARK)
        }

    def reached(self, code: CodeType, namespace: dict[str, Any], site: Site) -> None:
        module = self._home(namespace)
        if site.kind == "import" and module:
            for name in site.name.module_names(namespace):
                self._imported(sys.modules.get(name), name, code, set())
        elif site.kind == "import":
            return
        elif site.chain == Chain((), Use.WRITE):
            if module and not self._fixed.is_cache(namespace.get(site.name)):
                place = module.to("namespace")
                self._definitions.read_global(namespace, place, Role.LIBRARY, code, site)
        elif found := self._resolve(namespace, module, _dotted(site), False):
            value, path, count = found
            self._fixed.follow_state(
                value, path, site.chain._replace(steps=site.chain.steps[count:]), code
            )

    def _home(self, namespace: dict[str, Any]) -> Source | None:
        """None where only hazards count."""
        module = sys.modules.get(name := namespace.get("__name__", ""))
        if str(name).partition(".")[0] in kinds.STATELESS_PACKAGES:
            return None
        is_modules = module is not None and kinds.instance_dict(module) is namespace
        return Source(None, "module", name) if is_modules else None

    def _resolve(
        self, namespace: dict[str, Any], owner: Source | None, names: Sequence[str], binds: bool
    ) -> tuple[Any, Source | None, int] | None:
        """Follows `a.b.c` through modules to state, with its path and the attributes it took."""
        for count, name in enumerate(names):
            value, is_last = namespace.get(name, ABSENT), count + 1 == len(names)
            if value is ABSENT and not count:
                is_hazard = hazards.hazard_of(value := _BUILTINS.get(name), in_library=True)
                return (value, None, 0) if is_hazard else None
            if value is ABSENT and "__getattr__" in namespace and owner:
                return owner.read(()), owner, count - 1
            place = owner and member_path(owner, name)
            inner = _module_path(value) if issubclass(type(value), ModuleType) else None
            if not ((inner and not is_last) or self._fixed.is_fixed(value, place)):
                return (value, place, count) if place or hazards.hazard_of(value, True) else None
            if binds and owner:
                self._fixed.bind(owner, name, value)
            if not inner:
                is_dated = not is_last and names[count + 1] in hazards.DATE_ATTRIBUTES
                return (value, place, count) if is_dated and isinstance(value, type) else None
            namespace, owner = kinds.instance_dict(value), owner and inner
        return None

    def _imported(self, module: Any, name: str, code: CodeType, seen: set[int]) -> None:
        """The code has `module` in a variable, so it may read any attribute that it names."""
        if not isinstance(module, ModuleType) or id(module) in seen:
            return
        seen.add(id(module))
        if (owner := _module_path(module)) is None:
            self._reads.expose(module, Source(None, "module", name), Role.AMBIENT)
            return
        for attribute in code.co_names:
            value, place = vars(module).get(attribute, ABSENT), member_path(owner, attribute)
            if isinstance(value, ModuleType):
                self._imported(value, value.__name__, code, seen)
            elif not self._fixed.is_fixed(value, place):
                self._fixed.follow_state(value, place, code=code)
            elif not attribute.startswith("__"):
                self._fixed.bind(owner, attribute, value)


def _outer_name(code: CodeType) -> str:
    return code.co_qualname.partition(".")[0]


def _dotted(site: Site) -> tuple[str, ...]:
    names = [site.name]
    for step, name in site.chain.steps:
        if step != "attribute":
            break
        names.append(name)
    return tuple(names)
