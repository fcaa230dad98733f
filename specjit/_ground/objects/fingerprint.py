"""Keys that outlive a process."""

import dataclasses
import enum
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.extend.core
import numpy as np

from specjit._ground import origins
from specjit._ground.jax_api import stages, trees
from specjit._ground.objects import kinds
from specjit._ground.objects.children import Children
from specjit._ground.objects.libraries import class_label, label
from specjit._ground.objects.walk import Walk
from specjit._ground.reasons import with_article


def digest(*values: object) -> str:
    """A digest of values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


class Fingerprint(Walk):
    """A walk that ends in one digest for each named part."""

    MAX_ITEMS = 2_000_000
    MAX_BYTES = 16 << 30

    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[str, str] = {}

    def begin(self, part: str) -> None:
        if self.tokens:
            self.parts[self.part] = digest(self.parts.get(self.part), self.tokens)
            self.tokens = []
        super().begin(part)

    def finish(self) -> None:
        super().finish()
        self.begin("")

    def add(self, part: str, value: object) -> None:
        self.begin(part)
        self.visit(value)

    def by_identity(self, value: object, name: str | None = None) -> None:
        self.tokens.append(name)

    def device_array(self, value: Any) -> None:
        if value.is_deleted() or not value.is_fully_addressable:
            self.opaque(value)
            return
        self.tokens.append(repr(value.aval))
        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                value = jax.random.key_data(value)
        self.host_array(np.asarray(value))

    def jax_value(self, value: Any) -> None:
        mesh = getattr(value, "mesh", value)
        has_devices = isinstance(mesh, jax.sharding.Mesh) and not mesh.empty
        self.tokens += repr(value), mesh.device_ids.tolist() if has_devices else None


class Digest(Fingerprint):
    """All that some values hold, for another process to compare. Raises UnkeyableError.

    It leaves out the globals of functions, which have facts of their own once the code runs.
    """

    def __init__(self, *values: object, shallow: bool = False) -> None:
        """If `shallow`, it also leaves out the members of classes and what wrappers wrap."""
        super().__init__()
        self._shallow = shallow
        for value in values:
            self.add("", value)
        self.finish()

    @property
    def digest(self) -> str:
        return digest(sorted(self.parts.items()))

    def by_identity(self, value: object, name: str | None = None) -> None:
        self.tokens += name, label(value) if name and origins.library_name(value) else None

    def opaque(self, value: object) -> None:
        self.refuse(f"is {with_article(type(value).__name__)}, whose state cannot be read")

    def device_array(self, value: Any) -> None:
        self.visit(value.sharding if value.committed else None)
        super().device_array(value)

    def members(self, value: Any) -> Iterable[Any]:
        if all(type(member) in kinds.NUMBERS for member in value):
            return value  # type: ignore[no-any-return]
        if kinds.EXACT.issuperset(map(type, value)):
            return sorted(value, key=repr)
        return sorted(value, key=lambda member: Digest(member).digest)

    def compound(self, value: Any, cls: type) -> None:
        if value is kinds.ABSENT:
            self.tokens.append(repr(value))
        elif kinds.is_inert(value):
            self.by_identity(value, cls.__name__)
        elif not self._shallow or not callable(value) or issubclass(cls, enum.Enum):
            super().compound(value, cls)
        elif issubclass(cls, kinds.Wrapper):
            self.sequence(value.keyed_parts()[1:])
        elif (options := stages.jit_options(value)) is not None:
            self.visit(options)
        else:
            super().compound(value, cls)

    def parts_of(self, value: Any, inside: Children) -> tuple[object, ...] | None:
        parts = super().parts_of(value, inside)
        if type(value) is dataclasses.Field and isinstance(value.type, type | str):
            return parts, getattr(value.type, "__name__", value.type)  # Code may convert with it.
        return parts

    def instance(self, value: object, inside: Children) -> None:
        # A primitive's rules sit in JAX's tables, and a Ref's value on a device.
        if isinstance(value, jax.extend.core.Primitive) and origins.is_library_primitive(value):
            self.tokens.append(value.name)
        elif isinstance(value, jax.Ref | jax.extend.core.Primitive):
            self.opaque(value)
        else:
            super().instance(value, inside)

    def class_attribute(self, name: str, value: Any) -> None:
        is_special = name.startswith("__") and not (callable(value) or hasattr(value, "__get__"))
        if name == "__pytree__":
            value = ["a rule" if self._shallow and callable(rule) else rule for rule in value]
        if is_special or not self._shallow or isinstance(value, enum.Enum):
            super().class_attribute(name, value)

    def library_class(self, cls: type, name: str) -> None:
        self.tokens += name, class_label(cls)
        for rule in trees.pytree_rules(cls):
            self.visit(rule) if origins.is_users_function(rule) else self.tokens.append(label(rule))
