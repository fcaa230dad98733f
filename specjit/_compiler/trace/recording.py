"""Starts the recorder for a call."""

from collections.abc import Sequence
from typing import Any

from specjit._ground.facts import monitoring
from specjit._ground.facts.definitions import is_users_class
from specjit._ground.facts.facts import Role
from specjit._ground.facts.recorder import Recorder
from specjit._ground.facts.sources import FUNCTION, Source, root
from specjit._ground.signatures.signature import Call


def argument_paths(call: Call) -> list[Source]:
    names = *call.parameters.static_names, *call.parameters.dynamic_names
    return [root(index, name) for index, name in enumerate(names, 1)]


def recorder_for(call: Call, ignored: Sequence[str], stops_at_unkeyable: bool) -> Recorder:
    with monitoring.paused():
        recorder, paths = Recorder(call.roots, ignored, stops_at_unkeyable), argument_paths(call)
        for value, path in zip(call.statics, paths, strict=False):
            recorder.arguments.add_literal(value, path)
        for value, path in zip(call.dynamics, paths[len(call.statics) :], strict=True):
            recorder.arguments.add_tree(value, path)
        recorder.worklist.drain()
        _add_function(recorder, call.parameters.function, call.parameters.dynamic_state)
        return recorder


def _add_function(recorder: Recorder, function: Any, is_part_of_tree: bool) -> None:
    """Where the function is a pytree or a method of one, the trace gets a copy of that."""
    if not is_part_of_tree:
        recorder.reads.expose(function, FUNCTION, Role.AMBIENT)
    elif hasattr(type(function), "__func__") and not is_users_class(type(function)):
        recorder.reads.expose(function.__func__, FUNCTION.to("attribute", "__func__"), Role.AMBIENT)
