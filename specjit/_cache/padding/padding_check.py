"""Compares a padded call with an unpadded one, once for each program."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from specjit._cache.dispatch.specialization import Selection
from specjit._cache.miss.builder import Builder, UntraceableError
from specjit._cache.miss.program import Program
from specjit._cache.miss.replay import replay
from specjit._cache.padding import leaks
from specjit._cache.padding.bucket import Extent, Padding
from specjit._cache.store import entries, location
from specjit._compiler.trace.variants import TraceHint, literal_values, variant_of
from specjit._ground.errors import SpecjitError, logger
from specjit._ground.facts import recorder
from specjit._ground.jax_api import buffers, cluster, context, jaxprs, serialization, stages
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import ban, events
from specjit._ground.python import cleanup
from specjit._ground.reasons import Cause, Reason
from specjit._ground.signatures.signature import Call, Level, Literal


class NotRepeatableError(SpecjitError):
    """The result depends on a callback or an effect, which must not be repeated."""


def _only_reports(equation: JaxprEqn) -> bool:
    return not equation.outvars and equation.primitive.name.endswith(("callback", "print"))


class UnpaddedRun:
    """Raises UntraceableError if the call cannot be traced."""

    def __init__(self, builder: Builder, call: Call, why: str) -> None:
        started, target = time.perf_counter(), builder.target(call)
        with context.constants_listed():
            trace = builder.trace(target, call, TraceHint(), undo=True)
        jaxpr, constants = jaxprs.open_trace(trace.traced)
        jaxpr = jaxprs.without_equations(jaxpr, _only_reports)
        if any(map(jaxprs.runs_python, jaxpr.eqns)):
            raise NotRepeatableError
        self.constants = [buffers.concrete_value(constant) for constant in constants]
        """The arrays that the function closes over."""
        self._call, self.spec = call, trace.spec
        run_trace = replay(jaxpr, [], trace.spec.guards)
        self._jitted = stages.fresh_jit(target.name, run_trace, **target.options.jit_options)
        builder.monitor.report(events.Compile(why, seconds=time.perf_counter() - started))

    def run(
        self, leaves: Sequence[object], constants: Sequence[object]
    ) -> tuple[Any, dict[int, Any]]:
        """The result, and the new values of the call's NNX variables by position."""
        spec, call = self.spec, self._call._replace(leaves=list(leaves))
        computed = spec.prologue.run(call) or spec.prologue.run(self._call) or ()
        with jax.debug_key_reuse(False):
            arrays = self._jitted(*constants, *spec.arguments(call, computed))
        result, values = spec.epilogue.build(arrays[: -1 if spec.guards else None], call, computed)
        return result, dict(zip(spec.epilogue.updated, values, strict=True))


_WHY = "the check that padding changes nothing"
_REMEMBERED = 4096


class Doubts(NamedTuple):
    """What may have hidden a leak from a check that passed."""

    blank_leaves: frozenset[int] = frozenset()
    share: float = 1.0
    """If it had too little padding to show a leak, the share of padding that it speaks for."""


def _share(extent: Extent) -> float:
    return 1 - extent.length / extent.size


def _doubts(blank: frozenset[int], visible: float, extent: Extent) -> Doubts:
    share = _share(extent)
    return Doubts(blank, max(2 * share, visible / 5) if share < visible else 1.0)


def _path_of(program: Program, call: Call) -> Hashable:
    spec = program.spec
    return variant_of(spec), literal_values(call, spec.literals), spec.primitives


def _scope_of_check(program: Program, call: Call, bucket: int) -> Hashable:
    """What one check speaks for: the same program for the same facts, at any size."""
    signature = call.signature
    leaves = [getattr(kind, "dtype", kind) for kind in signature.leaves]
    # Ranks check a global array together, whatever each has checked alone.
    ranks = cluster.ranks_of_placements(signature.placements) if cluster.is_job() else ()
    outline = signature._replace(leaves=tuple(leaves), placements=ranks)
    return bucket, outline, program.facts, _path_of(program, call)


def _on_host(leaf: Any) -> np.ndarray[Any, Any]:
    """A number that is no zero stands for what has no values, such as a key."""
    is_array = isinstance(getattr(leaf, "dtype", None), np.dtype) and not isinstance(leaf, jax.Ref)
    if is_array:
        return buffers.to_host(buffers.concrete_value(leaf))
    return np.asarray(float(leaf) if type(leaf) in (int, float) else np.pi)


def _finite(values: Any) -> Any:
    return np.isfinite(values) if leaks.is_inexact(values) else np.True_


def _is_filler(leaf: object, fills: Sequence[object]) -> bool:
    values = _on_host(leaf)
    return any((values == fill).all() for fill in (0, *fills))


def _is_blank(leaf: object, fills: Sequence[object]) -> bool:
    """Whether it can make an output the same with and without padding. One NaN can."""
    return _is_filler(leaf, fills) or not _finite(_on_host(leaf)).all()


def _shows_nothing(output: object) -> bool:
    values = _on_host(output)
    return not ((values != 0) & _finite(values)).any()


class PaddingCheck:
    def __init__(self, builder: Builder, padding: Padding) -> None:
        self._builder, self._padding = builder, padding
        self._fills = [bucket.fill_of(name) for bucket in padding.buckets for name in bucket.axes]
        self._lock, self._checking = cleanup.short_lock(), threading.RLock()
        self._passed: cachetools.LRUCache[Hashable, Doubts] = cachetools.LRUCache(_REMEMBERED)
        jax.extend.backend.register_backend_cache(self, f"specjit {builder.name}")

    def cache_clear(self) -> None:
        with self._lock:
            self._passed.clear()

    def run(
        self,
        selection: Selection,
        call: Call,
        unpadded: Callable[[], tuple[Any, ...]],
        extents: Sequence[Extent],
        buckets: frozenset[int],
    ) -> Any:
        """Run a call whose program has not passed for all of `buckets`, checking it if due."""
        program = selection.program
        assert program is not None

        def due() -> list[int]:
            return [each for each in buckets if not self._is_covered(program, call, each, extents)]

        if due():
            ban.check(self._builder.name, f"{_WHY} has not been made, which takes real arrays")
            # A trace must not wait: the thread that is checking may be waiting for it.
            turn = contextlib.nullcontext() if recorder.active() else cleanup.locked(self._checking)
            with cleanup.Recovery(), turn:
                if still_due := due():
                    exact = call.with_dynamics(unpadded())
                    return self._run_checked(selection, call, exact, extents, still_due)
        return selection.run(call)

    def _run_checked(
        self,
        selection: Selection,
        call: Call,
        exact: Call,
        extents: Sequence[Extent],
        due: Sequence[int],
    ) -> Any:
        program = selection.program
        assert program is not None

        def run() -> tuple[Any, dict[int, Any]]:
            return selection.run(call), {}  # It has written them back.

        try:
            if call.signature.level is Level.TOP:
                result, blank, visible = self._check_values(run, call, exact, extents)
            else:
                blank, visible = self._check_gradients(exact, call, extents)
                result = self._padding.trim(selection.run(call), extents)
        except NotRepeatableError:
            self._give_up([program], call, due)
            return self._padding.trim(selection.run(call), extents)
        except UntraceableError as error:  # The true values take a path that has no program.
            if not self._builder.options.fallback:
                raise error.failure.error from None
            result = exact.run(self._builder.target(exact).function)
            cause = error.failure.cause
            self._builder.monitor.ran_eagerly(cause.reworded(f"without its padding, {cause}"))
            return result
        for bucket in due:
            self._pass(program, call, bucket, _doubts(blank, visible, extents[bucket]), record=True)
        return result

    def run_ahead(
        self, programs: Sequence[Program], call: Call, exact: Call, extents: Sequence[Extent]
    ) -> None:
        """Check the one of `programs` that `call` would run, with a harmless copy in its place."""
        buckets = self._padding.to_check(extents)
        with cleanup.Recovery(), cleanup.locked(self._checking):
            if all(self._is_covered(p, call, b, extents) for p in programs for b in buckets):
                return
            try:
                copy = UnpaddedRun(self._builder, call, _WHY)
                run = functools.partial(copy.run, call.leaves, copy.constants)
                _, blank, visible = self._check_values(run, call, exact, extents)
            except NotRepeatableError:
                return self._give_up(programs, call, buckets)
            except UntraceableError:
                return
            for program in (p for p in programs if variant_of(p.spec) == variant_of(copy.spec)):
                for bucket in buckets:
                    doubts = _doubts(blank, visible, extents[bucket])
                    self._pass(program, call, bucket, doubts, record=True)

    def _give_up(self, programs: Sequence[Program], call: Call, buckets: Collection[int]) -> None:
        self._report_unchecked(Reason.CHECK_WOULD_REPEAT())
        for program, bucket in itertools.product(programs, buckets):
            self._pass(program, call, bucket, Doubts(), record=False)

    def report_pending(self, has_values: bool) -> None:
        given = "zeros, or data that misses a path" if has_values else "only shapes"
        self._report_unchecked(Reason.CHECK_PENDING(given=given))

    def _report_unchecked(self, why: Cause) -> None:
        why = why.reworded(f"has padding that is not checked: {why}")
        if location.is_read_only():
            logger.warning("%s %s", self._builder.name, why.with_cure())
        else:
            self._builder.monitor.report(events.Complaint(why, repeats=True))

    def is_due(self, program: Program, call: Call, bucket: int) -> bool:
        """Whether some call of this program could still need a check. This reads no values."""
        if bucket in program.padding_checked:
            return False
        is_recorded = self._is_recorded(program, call, bucket)
        if not is_recorded and self._doubts_about(program, call, bucket) != Doubts():
            return True
        self._pass(program, call, bucket, Doubts(), record=not is_recorded)
        return False

    def _doubts_about(self, program: Program, call: Call, bucket: int) -> Doubts | None:
        with self._lock:
            return self._passed.get(_scope_of_check(program, call, bucket))

    def _is_covered(
        self, program: Program, call: Call, bucket: int, extents: Sequence[Extent]
    ) -> bool:
        doubts = self._doubts_about(program, call, bucket)
        if bucket in program.padding_checked or doubts is None or doubts == Doubts():
            return not self.is_due(program, call, bucket)
        is_blank = (_is_blank(call.leaves[i], self._fills) for i in doubts.blank_leaves)
        return _share(extents[bucket]) <= doubts.share and all(is_blank)

    def _is_recorded(self, program: Program, call: Call, bucket: int) -> bool:
        records, key = self._builder.decisions.records, self._record_key(program, call, bucket)
        tiers = (records.has_records(local_only) for local_only in (True, False))
        return bool(key and any(has_records and records.find(key) for has_records in tiers))

    def _record_key(self, program: Program, call: Call, bucket: int) -> str | None:
        """A verdict on disk is for one stored program, whose key covers all that it reads."""
        key = program.storage.key
        # The check of a global array runs collectives, which no rank may skip.
        if not key or cluster.ranks_of(serialization.devices_of(program.executable)):
            return None
        return digest(_WHY, key, entries.sign(key.encode()), _path_of(program, call), bucket)

    def _pass(self, program: Program, call: Call, bucket: int, new: Doubts, record: bool) -> None:
        scope = _scope_of_check(program, call, bucket)
        with self._lock:
            old = self._passed.get(scope, new)
            left = Doubts(old.blank_leaves & new.blank_leaves, max(old.share, new.share))
            self._passed[scope] = left
        if left == Doubts():
            program.padding_checked.add(bucket)
            if record and (key := self._record_key(program, call, bucket)):
                self._builder.decisions.records.write(
                    key, eager=False, reason="padding was checked"
                )

    def _blank_leaves(self, exact: Call, padded: Call, outputs: object) -> frozenset[int]:
        """Zeros and NaNs prove nothing: of those, the mean is right with or without padding."""
        pairs = enumerate(zip(exact.signature.leaves, padded.signature.leaves, strict=True))
        resized = [i for i, (ours, theirs) in pairs if ours != theirs]
        floats = filter(leaks.is_inexact, jax.tree.leaves(outputs))
        if not any(map(_shows_nothing, floats)) and not all(
            _is_filler(exact.leaves[i], self._fills) for i in resized
        ):
            return frozenset()
        kinds = enumerate(exact.signature.leaves)
        arrays = (i for i, kind in kinds if type(kind) is not Literal)
        return frozenset(
            i for i in arrays if _is_blank(exact.leaves[i], self._fills if i in resized else ())
        )

    def _check_values(
        self,
        run_padded: Callable[[], tuple[Any, dict[int, Any]]],
        call: Call,
        exact: Call,
        extents: Sequence[Extent],
    ) -> tuple[Any, frozenset[int], float]:
        """`run_padded` gives the result, and the new values of NNX variables by position."""
        name, run = self._builder.name, UnpaddedRun(self._builder, exact, _WHY)
        # All this comes before the real call, which may donate its arguments.
        reference = leaks.Reference(run.run, [exact.leaves, run.constants])
        blank = self._blank_leaves(exact, call, reference.value)
        result, updated = run_padded()
        result = self._padding.trim(result, extents)
        reference.part(lambda both: both[0]).compare_result(name, result)
        for position in reference.value[1]:
            variable = call.variables[position]
            update = reference.part(lambda both, position=position: both[1][position])  # type: ignore[misc]
            what = f"The updated {type(variable).__name__}"
            update.compare_result(name, updated.get(position, variable.get_raw_value()), what)
        return result, blank, leaks.least_visible_share(reference.value)

    def _check_gradients(
        self, traced: Call, padded: Call, extents: Sequence[Extent]
    ) -> tuple[frozenset[int], float]:
        builder, padding, tree = self._builder, self._padding, traced.signature.tree
        values = list(map(buffers.concrete_value, traced.leaves))
        varying = [
            i
            for i, leaf in enumerate(traced.leaves)
            if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        ]

        def padded_arguments(leaves: list[Any]) -> tuple[Any, ...]:
            return padding.resized(tree.unflatten(leaves), extents)

        with jax.core.eval_context():
            exact = UnpaddedRun(builder, traced.with_dynamics(tree.unflatten(values)), _WHY)
            roomy = UnpaddedRun(builder, traced.with_dynamics(padded_arguments(values)), _WHY)

            def run_unpadded(leaves: list[Any]) -> Any:
                return exact.run(leaves, exact.constants)[0]

            def run_padded(leaves: list[Any]) -> Any:
                result, _ = roomy.run(jax.tree.leaves(padded_arguments(leaves)), roomy.constants)
                return padding.trim(result, extents)

            reference = leaks.Reference(run_unpadded, [values])
            reference.compare_result(builder.name, run_padded(values))
            names = traced.leaf_names()
            leaks.compare_gradients(builder.name, run_padded, run_unpadded, values, varying, names)
            blank = self._blank_leaves(traced, padded, reference.value)
            return blank, leaks.least_visible_share(reference.value)
