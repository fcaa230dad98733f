"""Plum's dispatch is native code. It depends on the methods that were registered, and no more."""

import re
from collections.abc import Callable
from typing import Any

from specjit._ground.integrations import Integration


def _method(function: Any, signature: Any, precedence: object) -> tuple[object, ...]:
    if signature is not None:
        return function, signature.types, repr(signature.varargs), signature.precedence
    hints = getattr(function, "__annotations__", {})
    names = re.findall(r"\w+", " ".join(hint for hint in hints.values() if type(hint) is str))
    named = [getattr(function, "__globals__", {}).get(name) for name in names]
    return function, hints, named, precedence


def _function(function: Any) -> tuple[object, ...]:
    """The same before its first call, which resolves what is pending, as after."""
    methods = (_method(*each) for each in (*function._resolved, *function._pending))
    return function._f, function._owner_name, *methods


def _summarizer(cls: type) -> Callable[[Any], tuple[object, ...]] | None:
    return _function if cls.__name__ == "Function" else None


INTEGRATION = Integration(pure_native=["plum"], summarizer=_summarizer)
