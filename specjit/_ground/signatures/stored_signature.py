"""A call's signature as digests that are the same in every process."""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from specjit._ground.objects.fingerprint import Digest
from specjit._ground.objects.literals import is_keyed_by_type
from specjit._ground.signatures.signature import Call, Literal


def _own_code(function: Any) -> object:
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    is_function = isinstance(function, FunctionType)
    return inspect.unwrap(function) if is_function else function


class StoredSignature(Digest):
    """Raises UnkeyableError."""

    def __init__(self, call: Call, options: object) -> None:
        super().__init__()
        signature = call.signature
        # Facts cover the code too. This keeps apart the entries of functions with one name.
        code = getattr(_own_code(call.parameters.function), "__code__", None)
        self.add("the function", code)
        self.add("the options", options)
        for name, value in zip(call.parameters.static_names, call.statics, strict=True):
            self.begin(f"the argument {name}")
            self._literal(value)
        leaves = zip(call.leaf_names(), signature.leaves, call.leaves, strict=True)
        for name, tree in zip(
            call.parameters.dynamic_names, signature.tree.children(), strict=True
        ):
            self.add(f"the argument {name}", tree)
            for _, (path, kind, leaf) in zip(range(tree.num_leaves), leaves, strict=False):
                self.begin(f"the argument {path}")
                self._literal(leaf) if type(kind) is Literal else self.tokens.append(repr(kind))
        self.add("the placement of the arguments", (signature.placements, signature.aliases))
        self.finish()

    def _literal(self, value: object) -> None:
        if is_keyed_by_type(value) or isinstance(value, type):
            self.tokens.append((value if isinstance(value, type) else type(value)).__qualname__)
        else:
            self.tokens.append(Digest(value, shallow=True).digest)
