"""Ends a trace that is unrolling a long `for`, so that the next one can roll it."""

import ast
import collections
from types import FrameType

from specjit._compiler.control_flow import loops
from specjit._compiler.rewrite import dataflow, functions
from specjit._compiler.trace.probes import value_of
from specjit._ground import origins
from specjit._ground.facts.sites import Probe
from specjit._ground.jax_api import context


class LongLoop(BaseException):
    """No `except Exception` takes it."""


class TripCounter:
    def __init__(self, outermost: FrameType) -> None:
        self._outermost = outermost
        self._in_all = collections.Counter[tuple[int, Probe]]()
        self._in_frame: dict[tuple[int, Probe], tuple[int, int, int]] = {}
        """The id of the latest frame to run each loop, its trips, and the equations before them."""

    def reached(self, probe: Probe, frame: FrameType) -> bool:
        """For each trip. Returns whether to hear of the next."""
        key = id(frame.f_code), probe
        if key not in self._in_all and type(value_of(probe.operands[0], frame)) in (
            list,
            tuple,
            dict,
        ):
            return False
        last, trips, before = self._in_frame.get(key) or (0, 0, context.count_staged())
        trips = trips + 1 if last == id(frame) else 1
        self._in_frame[key] = id(frame), trips, before
        self._in_all[key] += 1
        is_long = trips > loops.LONG + 1
        if not (is_long or self._in_all[key] > loops.LONG_TOGETHER):
            return True
        if context.count_staged() != before and self._could_roll(frame):
            raise LongLoop
        return False

    def _could_roll(self, frame: FrameType) -> bool:
        try:
            definition = functions.rewritable(frame.f_code, frame.f_globals).definition
        except Exception:
            return False
        statements = dataflow.walk(ast.iter_child_nodes(definition))
        if not any(isinstance(n, ast.For) and n.lineno == frame.f_lineno for n in statements):
            return False  # It is a comprehension.
        caller: FrameType | None = frame
        while caller and caller is not self._outermost:  # A library's callees are not rewritten.
            file = caller.f_code.co_filename
            if origins.is_library_file(file) and not origins.is_machinery(file):
                return False
            caller = caller.f_back
        return True
