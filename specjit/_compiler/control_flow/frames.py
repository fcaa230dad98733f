"""The object that rewritten code calls, one for each call of a rewritten function."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp

from specjit._compiler.control_flow import (
    arithmetic,
    branches,
    effects,
    growing_lists,
    heads,
    loops,
    slices,
)
from specjit._compiler.control_flow.arithmetic import is_traced, operate, truth
from specjit._compiler.control_flow.conversion import Conversion
from specjit._compiler.control_flow.forms import GrowingList
from specjit._compiler.control_flow.numbers import FLOATS_ALONE
from specjit._compiler.control_flow.refusals import Refusal, SoftRefusal
from specjit._compiler.control_flow.regions import NEXT, Block, Locals, Outcome, only
from specjit._compiler.rewrite import functions
from specjit._compiler.rewrite.dataflow import Exit
from specjit._compiler.rewrite.functions import Rewritten
from specjit._compiler.rewrite.rewriter import Fork
from specjit._compiler.values.operations import is_pure_function
from specjit._compiler.values.stand_ins import HostArray, is_host
from specjit._compiler.values.values import is_number
from specjit._ground import origins
from specjit._ground.facts import monitoring
from specjit._ground.facts import recorder as recorders
from specjit._ground.jax_api import avals
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Cause, Reason, with_article

Thunk = Callable[[], Any]
_STACKERS = jnp.stack, jnp.array, jnp.asarray
_LIST_READERS = sum, min, max, any, all, list, tuple, sorted, *_STACKERS


def _no_else() -> None:
    pass


def _note_reads(code: Rewritten, namespace: dict[str, Any]) -> None:
    """What the original would read counts, and a module only once it is imported."""
    for recorder in recorders.active():
        recorder.ran_instead(code.replaced, code.replacements, namespace)


def _converted(
    conversion: Conversion, is_outermost: bool, function: FunctionType
) -> FunctionType | None:
    if origins.is_library_function(function):
        return None
    with monitoring.paused():
        rewritten = functions.rewritten(function)
    if isinstance(rewritten, Cause):
        code, name = function.__code__, function.__qualname__
        if conversion.region:
            raise conversion.refuse(Reason.CALLS_NOT_REWRITABLE(function=name, cause=rewritten))
        conversion.unconverted[code.co_filename, code.co_firstlineno] = rewritten
        return None
    _note_reads(rewritten, function.__globals__)
    frame = functools.partial(Frame, conversion, rewritten, function.__globals__, is_outermost)
    return rewritten.function(function, frame)


def follow(function: object, is_outermost: bool = False) -> Any:
    """What to call in place of `function`. Outside a converting trace it is `function` itself."""
    if (conversion := current.conversion) is None:
        return function
    convert = functools.partial(_converted, conversion, is_outermost)
    return functions.with_function(function, convert) or function


def _following(function: Any) -> object:
    """Safe to hand to a library, which may keep it, or call it on another thread."""
    if not origins.is_users_function(origins.unbound(function)):
        return function
    return functools.wraps(function)(lambda *args, **kwargs: follow(function)(*args, **kwargs))


class Frame(Locals):
    def __init__(
        self,
        conversion: Conversion,
        code: Rewritten,
        namespace: dict[str, Any],
        is_outermost: bool,
        variables: FunctionType,
    ) -> None:
        super().__init__(conversion, variables, code.captured)
        self._code, self._namespace, self._is_outermost = code, namespace, is_outermost
        self._sites = code.sites
        self._loops: list[loops.Loop] = []

    def imported(self) -> None:
        _note_reads(self._code, self._namespace)

    # ---- Statements ----

    def run(self, body: Block) -> Any:
        value = (body() or NEXT).value
        if self._is_outermost:
            return value
        listed = functools.partial(growing_lists.listed, self.conversion)
        return growing_lists.replace_all(self.conversion, value, listed)

    def leave(self, how: str, value: object = None) -> Outcome:
        return only(Exit[how], value)

    def head(self) -> Outcome:
        return self._loops[-1].head()

    def then(self, site: int, outcome: Outcome | None, rest: Block) -> Outcome | None:
        goes_on, otherwise = branches.split(outcome or NEXT, [Exit.NEXT])
        return self.branch(site, goes_on, rest, lambda: otherwise)

    def branch(self, site: int, test: object, body: Block, orelse: Block | None) -> Outcome | None:
        place, loop = self._sites[site], self._loops[-1] if self._loops else None
        if place.leaves_loop and loop and loop.keeps_to_guards:
            test = loop.decide(test)
        return branches.branch(self, place, test, [body, orelse or _no_else])

    def while_loop(
        self, site: int, test: Thunk, body: Block, orelse: Block | None
    ) -> Outcome | None:
        return self._run_loop(site, loops.While(self, self._sites[site], test, body), orelse)

    def for_loop(self, site: int, items: Any, body: Any, orelse: Block | None) -> Outcome | None:
        loop: loops.Loop
        place = self._sites[site]
        if (found := heads.indexed(self.conversion, items)) is not None:
            loop = loops.ForRange(self, place, found[:3], lambda at: body(found.item(at)))
        else:
            loop = loops.ForEach(self, place, self.iterated(items), body)
        return self._run_loop(site, loop, orelse)

    def _run_loop(self, site: int, loop: loops.Loop, orelse: Block | None) -> Outcome | None:
        self._loops.append(loop)
        try:
            outcome = loop.run()
        finally:
            self._loops.pop()
        ends = [Exit.BREAK] if orelse else [Exit.BREAK, Exit.DONE]
        outcome = branches.renamed(outcome, ends, Exit.NEXT)
        return branches.then(self, self._sites[site], outcome, [Exit.DONE], orelse or _no_else)

    # ---- Expressions ----

    def truth(self, value: object) -> Any:
        value = value.length if type(value) is GrowingList else value
        return arithmetic.truth(self.conversion, value)

    def negate(self, test: object) -> object:
        return arithmetic.negate(self.conversion, test)

    def connect(self, site: int, is_and: bool, first: object, second: Thunk) -> object:
        return _connect(self, self._sites[site], is_and, first, second)

    def choose(self, site: int, test: object, body: Thunk, orelse: Thunk) -> Any:
        return branches.choose(self, self._sites[site], test, body, orelse)

    def pick(self, site: int, is_and: bool, first: object, second: Thunk) -> object:
        """`and` or `or`, where the value is wanted and not just its truth."""
        arms = (second, lambda: first) if is_and else (lambda: first, second)
        return self.choose(site, self.truth(first), *arms)

    def chain(
        self, site: int, names: Sequence[str], left: object, right: object, *rest: Thunk
    ) -> object:
        first = self.operate(names[0], left, right)
        if not rest:
            return first
        return self.pick(
            site, True, first, lambda: self.chain(site, names[1:], right, rest[0](), *rest[1:])
        )

    def operate(self, name: str, *operands: object) -> object:
        result = arithmetic.operate(self.conversion, name, *operands)
        if type(operands[0]) is str and name == "mod":
            self.shown(operands[1])
        is_new = type(result) in (list, dict) and type(operands[0]) in (list, dict, int)
        return self.made(result) if is_new else result

    def item(self, holder: object, index: object) -> Thunk:
        return slices.item(self.conversion, holder, index)

    def update(self, name: str, target: object, operand: object) -> Any:
        if id(target) in self.conversion.numpy_arrays:
            raise self.conversion.refuse(Reason.CHANGES_OBJECT(what="a NumPy array in place"))
        is_array = isinstance(target, jax.Array) and type(target) is not HostArray
        if not hasattr(type(target), method := f"__i{name}__") or is_array:
            return self.operate(name, target, operand)
        return getattr(operator, method)(self.changing(target), self.iterated(operand))

    # ---- What could tell a staged value from Python's ----

    def made(self, value: object) -> object:
        return self.conversion.note_new(value)

    def changing(self, holder: object) -> Any:
        return effects.changing(self.conversion, holder)

    def will_change(self, holder: Thunk) -> None:
        if self.conversion.region or self.conversion.joined:
            self.changing(holder())

    def changing_outer(self, name: str) -> None:
        if self.conversion.region:
            what = f"`{name}`, which is not its own variable"
            raise self.conversion.refuse(Reason.CHANGES_OBJECT(what=what))

    def iterated(self, value: object) -> Any:
        return effects.iterated(self.conversion, value)

    def identified(self, value: object) -> object:
        if id(value) in self.conversion.joined or id(value) in self.conversion.marks:
            raise self.conversion.refuse(Reason.ASKS_IDENTITY(), SoftRefusal)
        if current.probes:
            current.probes.compared(value)
        return value

    def raising(self) -> None:
        """An error is about to reach the user's handler. The plain call may have no such error."""
        is_ours = isinstance(sys.exception(), TypeError | AttributeError | NameError)
        if is_ours and (self.conversion.marks or self.conversion.notes or self.conversion.region):
            raise self.conversion.refuse(Reason.CATCHES_ERROR())

    def shown(self, value: object) -> object:
        if self.conversion.holds_marks(value):
            what = "the value of a Python number that varies"
            raise self.conversion.refuse(Reason.NEEDS_VALUE(what=what))
        return value

    # ---- Calls ----

    def call(self, site: int, function: object, /, *args: Any, **kwargs: Any) -> Thunk:
        conversion, place = self.conversion, self._sites[site]
        if function is type and len(args) == 1 and current.probes:
            current.probes.ask("type", args, sys._getframe(1))
        host = next(filter(is_host, args), None) if is_pure_function(function) else None
        if host is not None and host.owner.is_pythons and not conversion.holds_marks(list(args)):
            return functools.partial(host.owner.call, function, *args, **kwargs)
        if len(args) == 1 and id(args[0]) in conversion.marks and is_pure_function(function):  # noqa: SIM102
            if (result := arithmetic.from_math(conversion, function, args[0])) is not None:
                return lambda: result
        if (staged := _STAGED.get(id(function))) and len(args) in staged[1] and not kwargs:
            return functools.partial(staged[0], self, place, *args)
        if type(function) is MethodType and is_traced(function.__self__):  # noqa: SIM102
            if function.__name__ == "item" and not args:
                return functools.partial(_item, self, place, function.__self__)
        if (callee := follow(function)) is not function:
            return functools.partial(callee, *args, **kwargs)
        while type(function) is functools.partial:
            args, kwargs = (*function.args, *args), function.keywords | kwargs
            function = function.func
        with monitoring.paused():
            effects.check_call(conversion, function, [*args, *kwargs.values()], kwargs)
        for recorder in recorders.active():
            recorder.will_call(function, sys._getframe(1))
        if conversion.region:
            args = tuple(effects.read_only(function, argument) for argument in args)
        if id(function) in effects.TRANSFORMATIONS:
            args = tuple(map(_following, args))
        if effects.makes_container(function):
            return lambda: effects.note_container(
                conversion, function, args, function(*args, **kwargs)
            )
        return functools.partial(function, *args, **kwargs)

    def call_last(self, site: int, function: object, /, *args: Any, **kwargs: Any) -> Thunk:
        """The call in `return f(x)`, whose lists go straight to our own caller."""
        if self._is_outermost and (callee := follow(function, True)) is not function:
            return functools.partial(callee, *args, **kwargs)
        return self.call(site, function, *args, **kwargs)

    def call_in_head(self, site: int, function: object, /, *args: Any, **kwargs: Any) -> Thunk:
        """The call in `for i in range(n)` or `for a, b in zip(x, y)`."""
        if function is range and not (kwargs or heads.Indexed in map(type, args)):
            return functools.partial(heads.traced_range, self.conversion, *args)
        if (found := heads.combined(self.conversion, function, args, kwargs)) is not None:
            return lambda: found
        return self.call(
            site,
            function,
            *(self.made(heads.as_python(a)) if type(a) is heads.Indexed else a for a in args),
            **kwargs,
        )

    # ---- Lists that are appended to ----

    def own(self, items: object) -> None:
        if type(items) is list and id(items) in self.conversion.created_in:
            self.conversion.own_lists[id(items)] = items

    def append(self, site: int, items: Any, item: Any) -> Any:
        if type(items) is GrowingList or id(items) in self.conversion.own_lists:
            return growing_lists.append(self.conversion, items, item)
        self.call(site, items.append, item)()
        return items

    def last(self, site: int, items: object) -> object:
        return growing_lists.last(self, self._sites[site], items)

    def whole(self, name: str, items: object) -> object:
        """Any other use of the list, after which something else may refer to it."""
        if type(items) is GrowingList:
            self.slots[name].set(
                self.conversion, items := growing_lists.listed(self.conversion, items)
            )
        self.conversion.own_lists.pop(id(items), None)
        return items

    def call_on_list(
        self, site: int, name: str, function: object, items: Any, /, *args: object, **kwargs: object
    ) -> Thunk:
        if type(items) is GrowingList:
            if function is len:
                return lambda: items.length
            if function is bool:
                return self.call(site, bool, items.length)
            if any(function is each for each in _STACKERS) and not (args or kwargs):  # noqa: SIM102
                if (rows := growing_lists.stacked(self.conversion, items)) is not None:
                    is_weak = function is jnp.stack and jax.typeof(rows).weak_type
                    return lambda: avals.converted(rows, rows.dtype, weak_type=is_weak)
        is_reader = any(function is each for each in (len, bool, *_LIST_READERS))
        if type(items) is GrowingList or not is_reader:
            items = self.whole(name, items)
        return self.call(site, function, items, *args, **kwargs)


# ---- Python's built-in functions that take a decision, or give a Python number ----


_COLLECTIONS: tuple[type, ...] = list, tuple, type({}.values())


def _connect(
    scope: Locals, site: Fork, is_and: bool, first: object, second: Callable[[], Any]
) -> Any:
    """`and` or `or`, between results of `truth`."""
    if not is_traced(first):
        return second() if first is is_and else first
    conversion, seen = scope.conversion, []

    def other() -> Any:
        seen.append(arithmetic.verdict(conversion, result := second()))
        return result

    arms = (other, lambda: False) if is_and else (lambda: True, other)
    result = branches.choose(scope, site, first, *arms)
    if not is_traced(result) or not seen or site in conversion.refused:
        return result
    known = arithmetic.verdict(conversion, first).connected(is_and, seen[-1])
    return conversion.mark(result, known)


def _extreme(name: str, scope: Locals, site: Fork, *values: Any) -> object:
    """Python keeps the first of equals, and so the first NaN."""
    conversion = scope.conversion

    def better(best: object, value: object) -> object:
        wins = truth(conversion, operate(conversion, name, value, best))
        return branches.choose(scope, site, wins, lambda: value, lambda: best)

    items = values if values[1:] else list(effects.iterated(conversion, values[0]))
    return functools.reduce(better, items) if items else min(items)


def _quantify(is_all: bool, scope: Locals, site: Fork, values: Iterable[object]) -> object:
    """Python draws no item past the one that decides, which matters if drawing runs code."""
    conversion, result = scope.conversion, is_all
    is_lazy = type(values) not in _COLLECTIONS and not isinstance(values, jax.Array)
    for value in effects.iterated(conversion, values):
        result = _connect(scope, site, is_all, result, functools.partial(truth, conversion, value))
        if is_lazy and is_traced(result):
            name = "all" if is_all else "any"
            refusal = Refusal(
                Reason.NOT_A_LIST(function=name, cls=with_article(type(values).__name__))
            )
            result = branches.guard(conversion, site, result, refusal)
        if result is (not is_all):
            break
    return result


def _sum(scope: Locals, site: Fork, values: Iterable[object], start: Any = 0) -> object:
    conversion = scope.conversion
    items = list(effects.iterated(conversion, values))
    if not conversion.holds_marks([start, *items]):
        return sum(items, start)
    return functools.reduce(functools.partial(operate, conversion, "add"), items, start)


def _bool(scope: Locals, site: Fork, value: object) -> object:
    conversion = scope.conversion
    return arithmetic.negate(conversion, arithmetic.negate(conversion, truth(conversion, value)))


def _int(scope: Locals, site: Fork, value: Any) -> object:
    """Outside a loop or an arm it is a guard, since it is likely to be a size."""
    conversion = scope.conversion
    is_staged = conversion.region or conversion.peeling or id(value) in conversion.marks
    if is_traced(value) and not is_number(value) and is_staged:  # noqa: SIM102
        if (number := arithmetic.as_int(conversion, value)) is not None:
            return number
    if id(value) in conversion.marks:
        raise conversion.refuse(FLOATS_ALONE)
    return int(value)


def _float(scope: Locals, site: Fork, value: Any) -> object:
    number = scope.conversion.number_of(value)
    if number and number.is_pure:
        return operate(scope.conversion, "mul", value, 1.0)
    return float(value)


def _power(scope: Locals, site: Fork, base: Any, exponent: Any) -> object:
    """`jnp.power`, which like `**` treats a Python int as no array."""
    conversion = scope.conversion
    if id(exponent) in conversion.marks:
        base = jax.numpy.asarray(base) if type(base) is int else base
        if arithmetic.is_array(conversion, base):
            return operate(conversion, "pow", base, exponent)
    effects.check_call(conversion, jax.numpy.power, [base, exponent], {})
    return jax.numpy.power(base, exponent)


def _item(scope: Locals, site: Fork, value: Any) -> object:
    if value.shape or value.dtype.kind not in "biu":
        return value.item()
    return (_bool if value.dtype == bool else _int)(scope, site, value)


_STAGED: dict[int, tuple[Callable[..., Any], range]] = {
    id(min): (functools.partial(_extreme, "lt"), range(1, 1 << 16)),
    id(max): (functools.partial(_extreme, "gt"), range(1, 1 << 16)),
    id(all): (functools.partial(_quantify, True), range(1, 2)),
    id(any): (functools.partial(_quantify, False), range(1, 2)),
    id(sum): (_sum, range(1, 3)),
    id(abs): (lambda scope, _, value: operate(scope.conversion, "abs", value), range(1, 2)),
    id(bool): (_bool, range(1, 2)),
    id(int): (_int, range(1, 2)),
    id(float): (_float, range(1, 2)),
    id(jax.numpy.power): (_power, range(2, 3)),
    id(jax.numpy.pow): (_power, range(2, 3)),
}
"""By the built-in's id, what takes its place, and for how many positional arguments."""
