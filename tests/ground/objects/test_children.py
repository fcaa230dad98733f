"""Keys, digests and undoing agree on what is inside an object."""

import collections
import contextvars
import functools
import types

import jax
import pytest

from specjit._ground.facts.journal import holds_tracer
from specjit._ground.objects.fingerprint import Digest
from specjit._ground.objects.literals import freeze


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


class Described(property):
    def __init__(self, held):
        super().__init__(len)
        self.held = held


HOLDERS = {
    "slot": Slotted,
    "deque": lambda held: collections.deque([held]),
    "read-only view": lambda held: types.MappingProxyType({"key": held}),
    "method": lambda held: types.MethodType(len, held),
    "partial": lambda held: functools.partial(max, default=held),
    "slice": slice,
    "subclass of property": Described,
}
REFERENCES = {"default": lambda held: contextvars.ContextVar("variable", default=held)}


@pytest.mark.parametrize("name", HOLDERS | REFERENCES)
def test_a_change_inside_changes_the_key_and_the_digest(name):
    holder = (HOLDERS | REFERENCES)[name](held := [1])
    key, digest = freeze(holder), Digest(holder).digest
    held.append(2)
    assert freeze(holder) != key
    assert Digest(holder).digest != digest


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_tracer_inside_is_found(make):
    found = []
    jax.make_jaxpr(lambda x: found.extend(holds_tracer(make([it])) for it in (x, 1)))(1.0)
    assert found == [True, False]
