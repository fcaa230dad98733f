"""The things that a fact can say about the value at its path, and how each is compared."""

import functools
import itertools
import math
import operator
import reprlib
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

import numpy as np

from specjit._ground import origins
from specjit._ground.facts.bindings import Bindings
from specjit._ground.jax_api import buffers
from specjit._ground.objects import kinds, tables
from specjit._ground.objects.fingerprint import Digest, digest
from specjit._ground.objects.libraries import label
from specjit._ground.objects.literals import Snapshot, freeze
from specjit._ground.objects.walk import CLASS_BOOKKEEPING
from specjit._ground.python import bytecode
from specjit._ground.signatures.describe import array_text, text_of
from specjit._ground.signatures.metadata import TypeTest, number_types

_FEW_ITEMS = 50
HOOKED = ("__getattribute__", "__setattr__", "__delattr__", "__hash__")
"""The members that a class gains while a trace watches it."""

Namer = Callable[[Any], str]
"""Gives generated code a name for an object."""


@dataclass(frozen=True, slots=True)
class Expected:
    key: Hashable
    text: str = field(compare=False)
    witness: Any = field(compare=False)
    """What makes the generated test quick. It keeps none of the user's objects alive."""
    is_array: bool = field(compare=False)


class Check(NamedTuple):
    observe: Callable[[Any], Hashable] | None
    """A key for this process. None if there is nothing to check in memory."""
    portable: Callable[[Any], str] | None
    """A digest for another process. None if there is nothing to check there."""
    text: Callable[[Any], str] = text_of
    witness: Callable[[Any], Any] = lambda value: None
    shortcut: Callable[[str, Expected, Namer], str] | None = None
    """Generated code that is true only if the fact holds."""
    is_exact: bool = False
    """Whether the shortcut is also false only if it does not."""
    has_portable_key: bool = False
    """Whether `portable` is the digest of what `observe` gives."""

    def expect(self, value: object) -> Expected:
        key = self.observe(value) if self.observe else None
        return Expected(key, self.text(value), self.witness(value), hasattr(type(value), "dtype"))

    def holds(self, value: object, expected: Expected) -> bool:
        try:
            return self.observe is None or bool(self.observe(value) == expected.key)
        except Exception:  # Something of another kind is there now.
            return False

    def code(self, name: str, expected: Expected, hold: Namer) -> str:
        shortcut = self.shortcut(name, expected, hold) if self.shortcut else ""
        if self.is_exact:
            return shortcut
        general = f"{hold(self.observe)}({name}) == {hold(expected.key)}"
        return f"{shortcut} or {general}" if shortcut else general


def _contents_digest(value: object) -> str:
    return Digest(value).digest


def _same_value(name: str, expected: Expected, hold: Namer) -> str:
    value, cls = expected.witness, type(expected.witness)
    if cls is bool or value is None:
        return f"{name} is {value}"
    if cls in (int, str, bytes) or (cls is float and value and not math.isnan(value)):
        held = hold(value)
        return f"{name} is {held} or type({name}) is {cls.__name__} and {name} == {held}"
    return f"{name} is {hold(value)} or {hold(freeze)}({name}) == {hold(expected.key)}"


def _same_items(name: str, expected: Expected, hold: Namer) -> str:
    items = expected.witness
    if len(items) == 1:
        return f"len({name}) == 1 and [*{name}][0] is {hold(items[0])}"
    if len(items) > _FEW_ITEMS:
        same = f"{hold(tables.addresses)}({name}) == {hold(tables.addresses(items))}"
        return f"{name} is {hold(items)} or {same}"
    each = f" and all(map({hold(operator.is_)}, {name}, {hold(items)}))" if items else ""
    return f"len({name}) == {len(items)}{each}"


def _same_keys(name: str, expected: Expected, hold: Namer) -> str:
    if {*map(type, expected.witness)} == {str}:
        return f"[*{name}] == {hold(expected.witness)}"
    return _same_items(name, expected, hold)


def _token(value: object) -> object:
    """Libraries' own objects live on anyway, and comparing with them directly is quicker."""
    is_permanent = kinds.is_native(value) if isinstance(value, type) else False
    if is_permanent or (callable(value) and origins.library_name(value)):
        return kinds.StrongToken(value)
    return kinds.identity(value)


def _same_object(name: str, expected: Expected, hold: Namer) -> str:
    token = expected.witness
    if type(token) is kinds.StrongToken:
        return f"{name} is {hold(token.value)}"
    return f"{name} is {hold(token.reference)}() is not None"


def _code_of(function: FunctionType) -> Hashable:
    if type(function) is not FunctionType:
        return None
    has_defaults = function.__defaults__ is not None, function.__kwdefaults__ is not None
    return bytecode.essence(function.__code__), function.__name__, has_defaults


def _code_text(function: object) -> str:
    if type(function) is not FunctionType:
        return text_of(function)
    return f"{function.__name__} #{digest(_code_of(function))[:6]}"


def _same_code(name: str, expected: Expected, hold: Namer) -> str:
    code: CodeType = expected.witness
    _, own_name, has_defaults = cast(tuple[Any, ...], expected.key)
    tests = [f"type({name}) is {hold(FunctionType)}", f"{name}.__code__ is {hold(code)}"]
    counts = code.co_argcount, code.co_kwonlyargcount
    for attribute, has, count in zip(("", "kw"), has_defaults, counts, strict=True):
        tests += [f"{name}.__{attribute}defaults__ is None"] if count and not has else []
    # A factory's functions share their code, and may differ in nothing but their names.
    tests += [f"{name}.__name__ == {hold(own_name)}"] if "<locals>" in code.co_qualname else []
    return " and ".join(tests)


def _same_array(name: str, expected: Expected, hold: Namer) -> str:
    if isinstance(expected.key, tables.Copy):
        return f"{hold(expected.key.matches)}({name})"
    if expected.witness is None:  # `tables.array_key`, for a small one.
        dtype, shape, is_fortran, data = cast(tuple[Any, ...], expected.key)
        tests = [f"{name}.shape == {shape}", f"{name}.dtype == {hold(dtype)}"]
        tests += [f"{name}.flags.fnc is {is_fortran}"] if len(shape) > 1 else []
        return " and ".join([*tests, f"{hold(np.ndarray.tobytes)}({name}) == {hold(data)}"])
    general = f"{hold(tables.array_key)}({name}) == {hold(expected.key)}"
    reference, shape = expected.witness
    is_same = f"{name} is {hold(reference)}() and {name}.shape == {shape}"
    return f"{is_same} and not {name}.flags.writeable or {general}"


def _read_only_witness(array: np.ndarray) -> tuple[object, ...] | None:
    if array.nbytes <= tables.SMALL_BYTES:
        return None
    return weakref.ref(array) if array.base is None else type(None), array.shape


def _member_names(cls: type) -> tuple[str, ...]:
    return tuple(sorted(kinds.namespace_of(cls).keys() - CLASS_BOOKKEEPING))


def _same_aliases(names: str, expected: Expected, hold: Namer) -> str:
    each = names.strip("[]").split(", ")
    firsts = list(enumerate(cast(tuple[int, ...], expected.key)))
    tests = [f"{each[at]} is {each[first]}" for at, first in firsts if at != first]
    distinct = [each[at] for at, first in firsts if at == first]
    if len(distinct) <= 4:
        tests += [f"{a} is not {b}" for a, b in itertools.combinations(distinct, 2)]
    else:
        tests.append(f"len({{*map(id, [{', '.join(distinct)}])}}) == {len(distinct)}")
    return " and ".join(tests)


def is_scalar(array: Any) -> bool:
    """Whether the "scalar" check can take this JAX array."""
    return not array.shape and isinstance(array.dtype, np.dtype) and not array.is_deleted()


def _array_type(array: Any) -> tuple[object, ...]:
    return type(array), array.aval, buffers.placement_of(array) if array.committed else None


def _kind_of(value: Any) -> Hashable:
    return type(value).__name__, *(
        (value.shape, str(value.dtype)) if type(value) is np.ndarray else ()
    )


def _by_key(observe: Callable[[Any], Hashable], **more: Any) -> Check:
    """A check whose key is plain data, and so the same in every process."""
    return Check(observe, lambda value: digest(observe(value)), has_portable_key=True, **more)


def _size(value: Any) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else len(value)


_identity = functools.partial(Check, kinds.identity, witness=_token, shortcut=_same_object)
_keys = functools.partial(
    _by_key, text=lambda it: f"the keys {reprlib.repr(list(it))}", witness=list, shortcut=_same_keys
)
_items = functools.partial(
    Check, lambda items: freeze(tuple(items)), witness=tuple, shortcut=_same_items
)

CHECKS = {
    "value": Check(
        freeze, _contents_digest, witness=lambda v: v, shortcut=_same_value, is_exact=True
    ),
    "items": _items(lambda items: _contents_digest(tuple(items))),
    "set": _items(lambda members: _contents_digest(set(members))),
    "same objects": Check(
        lambda items: tuple(map(kinds.identity, items)),
        None,
        text=lambda items: f"{len(items) // 2} results",
    ),
    "length": _by_key(
        len,
        text=lambda value: f"{len(value)} items",
        shortcut=lambda name, expected, hold: f"len({name}) == {expected.key}",
        is_exact=True,
    ),
    "keys": _keys(lambda mapping: tuple(map(repr, mapping))),
    # For tree metadata, whose values the signature has. On disk it has their types too.
    "number types": Check(
        number_types,
        None,
        witness=TypeTest.like,
        shortcut=lambda name, expected, hold: expected.witness.code(name, hold),
        is_exact=True,
    ),
    "key types": Check(
        lambda mapping: number_types(frozenset(mapping)),
        None,
        text=lambda mapping: f"the keys {text_of(list(mapping))}",
        shortcut=lambda name, expected, hold: (
            "" if expected.key else f"{hold({int, str}.issuperset)}(map(type, {name}))"
        ),
    ),
    "key set": _keys(lambda mapping: tuple(sorted(map(repr, mapping)))),
    "names": _by_key(
        lambda namespace: tuple(filter(kinds.is_own_global, tuple(namespace))),
        text=lambda namespace: f"{len(namespace)} names",
    ),
    "secret": _by_key(
        digest, text=lambda value: "unset" if value is None else f"#{digest(value)[:6]}"
    ),
    "array": Check(
        tables.array_key,
        _contents_digest,
        witness=_read_only_witness,
        shortcut=_same_array,
        is_exact=True,
    ),
    "bindings": Check(lambda bindings: bindings, Bindings.labels),
    "binding": _identity(label, is_exact=True),
    "contents": Check(lambda value: Snapshot(value).key, _contents_digest),
    "identity": _identity(_contents_digest, is_exact=True),
    # Its parts have facts of their own, so another process compares only what it is.
    "outline": _identity(lambda value: Digest(value, shallow=True).digest, is_exact=True),
    "object": _identity(None, is_exact=True),
    "size": _by_key(
        _size, text=lambda value: f"size {getattr(value, 'shape', None) or len(value)}"
    ),
    "code": _by_key(
        _code_of, text=_code_text, witness=operator.attrgetter("__code__"), shortcut=_same_code
    ),
    "members": _by_key(
        _member_names,
        text=lambda cls: f"{len(_member_names(cls))} members",
        witness=lambda cls: len(kinds.namespace_of(cls)),
        shortcut=lambda name, expected, hold: f"len({name}.__dict__) == {expected.witness}",
    ),
    "aliases": _by_key(
        kinds.aliases,
        text=lambda values: str(kinds.aliases(values)),
        shortcut=_same_aliases,
        is_exact=True,
    ),
    "address": _by_key(
        lambda pair: pair[0] == id(pair[1]),
        text=lambda pair: "its id" if pair[0] == id(pair[1]) else "another id",
        shortcut=lambda names, expected, hold: "{} == id({})".format(*names[1:-1].split(", ")),
        is_exact=True,
    ),
    "stored aliases": Check(None, lambda values: digest(kinds.aliases(values)), text=lambda _: ""),
    "stored binding": Check(None, label),
    "stored contents": Check(None, _contents_digest),
    "memo": Check(None, _contents_digest),
    "input": Check(
        _array_type,
        lambda array: _contents_digest((repr(array.aval), array.committed and array.sharding)),
        text=array_text,
        witness=buffers.type_test,
        shortcut=lambda name, expected, hold: expected.witness(name, hold),
    ),
    "kind": _by_key(
        _kind_of,
        text=lambda value: array_text(value) if hasattr(value, "dtype") else type(value).__name__,
        witness=type,
        shortcut=lambda name, expected, hold: (
            "" if expected.witness is np.ndarray else f"type({name}) is {hold(expected.witness)}"
        ),
    ),
    "scalar": Check(lambda array: (array.aval, np.asarray(array).tobytes()), _contents_digest),
    "never": Check(lambda _: object(), None, text=lambda _: "changing"),
}
