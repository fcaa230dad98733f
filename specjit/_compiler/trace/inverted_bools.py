"""Warns of `~done` on a bool argument: -2 in Python, but False where `jax.jit` traces it."""

import dis
import re
from collections.abc import Iterable, Iterator
from types import CodeType

from specjit._ground.errors import warn
from specjit._ground.signatures.signature import Call

_INVERT = dis.opmap["UNARY_INVERT"]


def _inverted_names(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """The variable, attribute or key just before each `~`, and the line."""
    if _INVERT not in code.co_code[::2]:
        return
    name = None
    for instruction in dis.get_instructions(code):
        if instruction.opcode == _INVERT and isinstance(name, str):
            yield name, instruction.positions and instruction.positions.lineno
        if instruction.opname != "BINARY_SUBSCR" and instruction.argrepr != "[]":
            loaded = instruction.argval if instruction.opname.startswith("LOAD") else None
            name = loaded[-1] if isinstance(loaded, tuple) and loaded else loaded


def warn_of_inverted_bools(function_name: str, call: Call, codes: Iterable[CodeType]) -> None:
    if not any(type(leaf) is bool for leaf in call.leaves):
        return
    named = zip(call.leaf_names(), call.leaves, strict=True)
    bools = {re.findall(r"\w+", path)[-1]: path for path, leaf in named if type(leaf) is bool}
    for code in codes:
        for name, line in _inverted_names(code):
            if name in bools:
                warn(
                    f"{function_name} gets {bools[name]} as a Python bool, so `~{name}` at "
                    f"{code.co_filename}:{line} is -1 or -2, where jax.jit gives True or False. "
                    f"Write jnp.logical_not({name}), or pass an array.",
                    UserWarning,
                )
