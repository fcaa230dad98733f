"""Watches the traces of one call, and gives the facts that they read."""

import collections
import contextlib
import dis
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from specjit._ground import origins
from specjit._ground.errors import UnkeyableError
from specjit._ground.facts import hazards, monitoring, undoing
from specjit._ground.facts.arguments import Arguments
from specjit._ground.facts.definitions import Definitions, codes_behind
from specjit._ground.facts.facts import FactsBuilder, Role, Subject
from specjit._ground.facts.hazards import Audit
from specjit._ground.facts.journal import Journal, is_users
from specjit._ground.facts.library_reads import LibraryReads
from specjit._ground.facts.process_reads import Callers, ProcessReads
from specjit._ground.facts.reads import REFLECTION, Reads, WatchedObject
from specjit._ground.facts.sites import (
    NO_CHAIN,
    TRIP,
    Chain,
    Coverage,
    Order,
    Probe,
    Site,
    Use,
    bypassed_names,
    distinct_sites,
    order_in,
    sites_of,
)
from specjit._ground.facts.sources import Roots, Source, member_path, module_path
from specjit._ground.facts.worklist import Worklist
from specjit._ground.integrations import for_module
from specjit._ground.jax_api import context, jaxprs, rules
from specjit._ground.objects import kinds
from specjit._ground.objects.literals import Snapshot, is_constant
from specjit._ground.python.trace_state import current
from specjit._ground.reasons import Reason, with_article

_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "dir", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers"}
)
_CACHE_KEYS = frozenset({"__eq__", "__hash__"})
_EVERYTHING = frozenset({"__dict__", *hazards.BYPASSES})


_WRITE = Chain((), Use.WRITE)


def _is_plain_store(watched: WatchedObject, name: str, caller: FrameType) -> bool:
    """Whether `caller` puts a value in the object's dict, with no descriptor or method between."""
    bases = [kinds.namespace_of(base) for base in type(watched.value).__mro__[:-1]]
    is_plain = not any(hasattr(b.get(name), "__set__") or "__setattr__" in b for b in bases)
    is_store = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "STORE_ATTR"
    is_undone = watched.role.keeps_writes or is_users(watched.value)
    return is_plain and is_store and is_undone and watched.role is not Role.LIBRARY


def _moves_on(watched: WatchedObject, name: str) -> bool:
    """Whether a write is for good, to an object that is not made for traces, as a simulator is."""
    value, module = watched.value, origins.module_of(type(watched.value))
    is_held = watched.role is not Role.LIBRARY or module == "threading"
    if not is_held or is_users(value) or module == "unittest.mock" or undoing.sorts_itself(value):
        return False
    is_fill = kinds.instance_dict(value).get(name) is None
    has_state = for_module(module).has_stateful_objects or not hazards.may_be_traced_once(module)
    return has_state and not (is_fill or isinstance(value, ModuleType))


class _Refused(BaseException):
    """Stops a trace before it uses something with no key. No `except Exception` takes it."""


def active() -> "Sequence[Recorder]":
    """The recorders of the traces that this thread is inside."""
    return current.recorders  # type: ignore[return-value]


def _unwatched(method: Callable[..., None]) -> Callable[..., None]:
    """What a recorder does is no part of the trace."""

    def paused(self: "Recorder", *arguments: object) -> None:
        listeners, current.recorders = current.recorders, ()
        try:
            method(self, *arguments)
            self.worklist.drain()
        except Exception as error:
            if not self.is_forgiving:
                raise
            self.audit.problems.append(Reason.WATCH_FAILED(error=type(error).__name__))
        finally:
            current.recorders = listeners
        if self.may_stop and self.must_stop():
            self.may_stop = self.journal.has_stream = False  # It has yet to use the stream.
            raise _Refused(self)

    return paused


class Recorder:
    def __init__(
        self, roots: Roots, ignored: Sequence[str] = (), stops_at_unkeyable: bool = False
    ) -> None:
        self.roots = roots
        self.facts, self.worklist = FactsBuilder(ignored), Worklist()
        self.journal, self.audit = Journal(self.facts), Audit()
        # The worklist's actions hold the parts, and a cycle would keep the arguments alive.
        self.reads = Reads(self.facts, weakref.proxy(self.worklist), self.journal, self.audit)
        self.definitions = Definitions(self.reads)
        self.libraries = LibraryReads(self.reads, self.definitions)
        self.arguments = Arguments(self.reads, self.definitions)
        self._callers = Callers()
        self.process = ProcessReads(self.reads, self._callers)
        self.stops_at_unkeyable = stops_at_unkeyable
        self.stops_at_effects = False
        self.has_effects: Callable[[str], bool] = lambda module: False
        """Whether a call from the user's code into that library has to happen each time."""
        self.on_probe: Callable[[Probe, FrameType], None] | None = None
        self.on_trip: Callable[[Probe, FrameType], bool] | None = None
        """It returns whether to hear of that loop again."""
        self.may_stop = False
        self.is_forgiving = False
        """Whether a failure of its own is only a problem to note."""
        self.is_complete = True
        self.settled: set[int] = set()
        self.stepped: dict[int, set[Site]] = {}
        self.user_code: dict[int, CodeType] = {}
        self._codes: list[tuple[CodeType, str]] = []
        self._sites: list[tuple[CodeType, Site]] = []
        self._library_code: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._library_sites: list[tuple[CodeType, Site]] = []
        self._attributes: dict[tuple[Source, str, Chain], None] = {}
        self._blind_attributes: dict[tuple[Source, str, Chain], None] = {}
        self._asks_identity = False
        self._pathless: dict[int, Source] = {}
        """The user's code that ran though no path leads to it, and the path to its globals."""
        self._bypassing: set[int] = set()
        self._on_call: Callable[[FrameType], None] | None = None
        self._reported: set[int] = set()
        """The user's code that would be settled, but for `_on_call`."""
        self._rewritten: set[int] = set()
        self._is_later = False
        self.concluded: set[Subject] = set()
        """What there were facts about when the trace ended."""

    @contextlib.contextmanager
    def watching(self, afresh: bool = True) -> Iterator[None]:
        """With `afresh`, jitted helpers run again though JAX has their traces."""
        self._callers.outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        try:
            with monitoring.paused():
                self.worklist.drain()
            with (
                context.afresh() if afresh else contextlib.nullcontext(),
                monitoring.listening(self),
            ):
                monitoring.canary()
                if id(monitoring.canary.__code__) not in self.settled:
                    self.audit.problems.append(Reason.UNWATCHED())
                    self.assume_everything()
                yield
        finally:
            self._callers.outer_frames = set()
            self.reads.hooks.remove_all()

    @contextlib.contextmanager
    def watching_later(self) -> Iterator[None]:
        """For lowering, in which rules and `expand` methods run."""
        self.settled, self._is_later = set(), True
        with self.watching(afresh=False):
            yield

    @_unwatched
    def note_lowering_rules(self, jaxpr: Any) -> None:
        names = tuple(sorted({each.primitive.name for each in jaxprs.equations_in(jaxpr.eqns)}))
        for platform in rules.platforms():
            source = Source(None, "lowerings", (platform, names))
            self.facts.note(source, "bindings", bindings := source.read(()), Role.LIBRARY)
            for primitive, entry in zip(bindings.keys, bindings.values, strict=True):
                if any(codes_behind(rule := rules.unwrapped(entry))):
                    place = Source(None, "lowering", (platform, primitive.name))
                    self.reads.expose(rule, place, Role.AMBIENT)

    @_unwatched
    def will_run_unseen(self, values: Sequence[object]) -> None:
        """XLA is going to call these, maybe in a thread of its own."""
        for value in values:
            self.reads.expose(value, Source(None, "held", kinds.StrongToken(value)), Role.AMBIENT)
        self.assume_everything()

    def must_stop(self) -> bool:
        audit = self.audit
        return bool(
            audit.unkeyable or audit.met_tracer or (audit.each_call and self.stops_at_effects)
        )

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """The block ends early, before the trace uses something that a program cannot stand for."""
        self.may_stop = self.stops_at_unkeyable
        try:
            yield
        except _Refused as refused:
            if refused.args[0] is not self:
                raise
        finally:
            self.may_stop = False

    @contextlib.contextmanager
    def reporting_calls(self, on_call: Callable[[FrameType], None]) -> Iterator[None]:
        """Pass on each start of the user's code, unless it is rewritten."""
        self._on_call = on_call
        self._reported = self.settled & self.user_code.keys() - self._rewritten
        self.settled -= self._reported
        monitoring.restart()
        try:
            yield
        finally:
            self.settled |= self._reported
            self._on_call, self._reported = None, set()

    @_unwatched
    def ran_instead(
        self,
        originals: Sequence[CodeType],
        rewritten: Sequence[CodeType],
        namespace: dict[str, Any],
    ) -> None:
        """Rewritten code is about to run. Suppose that the originals reach all their sites."""
        self.user_code.update((id(code), code) for code in rewritten)
        self._rewritten.update(map(id, rewritten))
        self.settled.update(map(id, rewritten))
        for code in originals:
            if id(code) not in self.user_code:
                self._user_started(code, namespace)
                self._reported.add(id(code))
            for site in distinct_sites(code):
                if site in self.stepped[id(code)]:
                    self._user_reached(code, namespace, site)
                    self.worklist.drain()
                elif site.kind == "import":  # The module may have come since.
                    self.definitions.imported(namespace, site)
        self.audit.unjudged.clear()

    @_unwatched
    def will_call(self, function: object, frame: FrameType) -> None:
        """For rewritten code, whose sites do not report."""
        if callable(function) and (action := hazards.hazard_of(function)):
            self.audit.unjudged.append((action, False))
            self._judge(frame)

    def _judge(self, frame: FrameType) -> None:
        """Note which of the hazards that `frame` has just met must happen on each call."""
        self.worklist.drain()
        if self.audit.unjudged:
            memoized = (("memoized", id(each.f_code)) for each, _ in traceback.walk_stack(frame))
            self.audit.judge(frame, happens_once=not self.worklist.happened.isdisjoint(memoized))

    def coverage(self) -> Coverage:
        return Coverage(
            tuple(self._codes),
            tuple(self._sites),
            self._library_code.copy(),
            tuple(self._library_sites),
            tuple(self._attributes | self._blind_attributes),
            tuple(self.process.checks.items()),
            self._asks_identity,
            self.worklist.assumes_everything,
            tuple(source for source, check in self.facts.table if check == "contents"),
            frozenset(each for each in self.worklist.happened if type(each) is not tuple),
            tuple(self.audit.problems),
            tuple(self.audit.each_call),
        )

    def unreachable_code(self) -> tuple[CodeType, ...]:
        known = self.definitions.known.keys() | self.reads.covered.keys()
        return tuple(self.user_code[number] for number in self._pathless if number not in known)

    @_unwatched
    def assume_everything(self) -> None:
        """For code that runs where it cannot be seen: suppose that all that has a path does."""
        self.worklist.assume_everything()
        self.reads.pin_inputs(self.roots)
        self._see_no_attributes()

    def _see_no_attributes(self) -> None:
        self.reads.sees_attributes = False
        for watched in tuple(self.reads.watched.values()):
            self._use(watched, "__dict__")

    @_unwatched
    def keep(self, value: object, is_returned: bool) -> None:
        """A program holds on to `value`, so all that it holds counts."""
        try:
            objects = Snapshot(value, lenient=True).parts_inside
        except UnkeyableError:
            objects = [value]
        for held in objects:
            source = self.facts.path_to(held)
            if source is None or self.reads.role_at(source) in (None, Role.METADATA):
                continue
            if watched := self.reads.watched.get(id(held)):
                self._use(watched, "__dict__")
                self.worklist.drain()
            if is_returned and not is_constant(held):
                self.facts.note(source, "object", held)

    def note_last_reads(self) -> None:
        """Those that only the whole trace shows."""
        self.reads.sees_attributes = False
        self.process.finish()
        for name in self.process.unwatched_modules & sys.modules.keys():
            self.libraries.add_module(name)
        looks_into_frames = {"f_globals", "f_locals"} <= self.worklist.happened
        if looks_into_frames or any("f_globals" in code.co_names for code, _ in self._codes):
            self._read_globals_named_in_strings()
        self.worklist.drain()

    def _read_globals_named_in_strings(self) -> None:
        """Some code has looked into its caller's frame, as for pandas' `query("a > @LIMIT")`."""
        values = [value for (at, _), value in self.facts.values.items() if at.key != "__doc__"]
        values += self.roots
        values += (constant for code, _ in self._codes for constant in code.co_consts)
        words = set(re.findall(r"\w+", " ".join(each for each in values if type(each) is str)))
        for code, name in self._codes:
            place = Source(None, "module", name).to("namespace")
            namespace = place.read(())
            for word in words & namespace.keys() if type(namespace) is dict else ():
                site = Site("global", word)
                self.definitions.read_global(namespace, place, Role.AMBIENT, code, site)

    # ---- Code ----

    def started(self, frame: FrameType) -> None:
        # Equinox's modules bypass the hooks on each read, and few of those modules are watched.
        is_new, watched = id(frame.f_code) not in self._bypassing, self.reads.watched
        if is_new or not watched.keys().isdisjoint(map(id, frame.f_locals.values())):
            self._started(frame)

    @_unwatched
    def _started(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if code is hazards.START_THREAD:
            if frame.f_back and self._callers.is_for_the_user(frame.f_back):
                self.audit.problems.append(Reason.STARTS_THREAD())
                self.assume_everything()
        elif id(code) in hazards.WATCHED_CALLS:
            self.process.started(frame)
            self._judge(frame)
        elif not origins.is_users_code(code, namespace):
            self._library_started(frame)
        elif id(code) in self.user_code or not self._callers.is_housekeeping(frame):
            self._users_frame_started(frame)

    def _users_frame_started(self, frame: FrameType) -> None:
        code, number = frame.f_code, id(frame.f_code)
        if self._is_later:  # The hooks are gone, and JAX may have the traces of jitted helpers.
            if code.co_name in _CACHE_KEYS:
                return
            self.assume_everything()
        if number not in self.user_code:
            self._user_started(code, frame.f_globals)
            if "__setattr__" not in code.co_names:  # Each call may write behind a hook's back.
                (self._reported if self._on_call else self.settled).add(number)
        if number not in self.settled and number not in self._reported:
            self._use_locals(frame)
        if self._on_call:
            self._on_call(frame)

    def _library_started(self, frame: FrameType) -> None:
        code, namespace, number = frame.f_code, frame.f_globals, id(frame.f_code)
        if frame.f_back and id(frame.f_back.f_code) in self.user_code:
            module = str(namespace.get("__name__"))
            if self.has_effects(module) and not self._callers.is_housekeeping(frame):
                action = f"calls {module.partition('.')[0]}"
                self.audit.each_call.append(Reason.EACH_CALL(action=action))
        if number not in self._library_code and not self._callers.is_housekeeping(frame):
            self._library_code_started(code, namespace)
        if hazards.BYPASSES.isdisjoint(code.co_names):
            if number in self._library_code or code is monitoring.canary.__code__:
                self.settled.add(number)
        else:
            self._bypassing |= {number} & self._library_code.keys()
            self._use_locals(frame, bypassed_names(code))

    def _library_code_started(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._library_code[id(code)] = code, namespace
        texts = (constant for constant in code.co_consts if type(constant) is str)
        self.worklist.fire([id(code), *code.co_names, *texts])
        is_pure = hazards.is_listed(code, namespace)
        if not is_pure and (sites := self.libraries.started(code, namespace)):
            self.stepped[id(code)] = sites

    def _library_reached(self, code: CodeType, site: Site) -> None:
        self.stepped[id(code)].discard(site)
        self._library_sites.append((code, site))
        self.libraries.reached(*self._library_code[id(code)], site)

    def _use_locals(self, frame: FrameType, names: Iterable[str] = ("__dict__",)) -> None:
        for value in tuple(frame.f_locals.values()):
            if (watched := self.reads.watched.get(id(value))) and watched.value is value:
                for name in names:
                    self._use(watched, name)

    def _user_started(self, code: CodeType, namespace: dict[str, Any]) -> None:
        number = id(code)
        self.user_code[number] = code
        self._codes.append((code, namespace.get("__name__", "")))
        self.stepped[number] = set(distinct_sites(code))
        self.audit.user_code_started(code)
        if order_in(code) is not Order.HIDDEN:
            self.reads.note_hash_seed()
        self.worklist.fire([number])
        self.worklist.drain()
        if not hazards.BYPASSES.isdisjoint(code.co_names) or "__get__" in code.co_names:
            self._see_no_attributes()
        if number not in self.definitions.known:
            module = module_path(namespace)
            held = Source(None, "held", kinds.StrongToken(namespace))
            self._pathless[number] = module.to("namespace") if module else held

    @_unwatched
    def reached(self, frame: FrameType, site: Site) -> None:
        code = frame.f_code
        if site.kind == "probe" and site.name.question.startswith(TRIP):
            is_users = id(code) in self.user_code
            if not (is_users and self.on_trip and self.on_trip(site.name, frame)):
                self.stepped[id(code)].discard(site)
        elif site.kind == "probe":
            if self.on_probe:
                self.on_probe(site.name, frame)
        elif id(code) in self.user_code:
            self.definitions.executed.add((id(code), site))
            self._user_reached(code, frame.f_globals, site)
        elif self._callers.is_for_the_user(frame):
            self._library_reached(code, site)
        self._judge(frame)

    def _user_reached(self, code: CodeType, namespace: dict[str, Any], site: Site) -> None:
        if site.kind == "probe":
            return
        self.stepped[id(code)].discard(site)
        self._sites.append((code, site))
        self.worklist.fire([(id(code), site)])
        if site.kind == "import":
            self.definitions.imported(namespace, site)
        elif site.name in _REFLECTIVE:
            self.worklist.fire([REFLECTION])
        elif site.kind == "attribute":
            self.worklist.fire([site.name])
        if site.kind == "global" and (place := self._pathless.get(id(code))):
            self.definitions.read_global(namespace, place, Role.AMBIENT, code, site)
        elif site.name == "id" and site.kind == "global":
            self._asks_identity = True

    # ---- Attributes ----

    def touched(self, owner: object, name: str, caller: FrameType, writes: bool) -> None:
        watched = self.reads.watched.get(id(owner))
        if watched is not None and name != "__class__" and (writes or name not in watched.names):
            self._touched(watched, name, caller, writes)

    @_unwatched
    def _touched(self, watched: WatchedObject, name: str, caller: FrameType, writes: bool) -> None:
        code = caller.f_code if id(caller.f_code) in self.user_code else None
        if isinstance(module := watched.value, ModuleType) and code is None:
            is_librarys = origins.is_library_module(module)
            if name[:2] == "__" or (is_librarys and not self._callers.is_for_the_user(caller)):
                return
        site = sites_of(code).get(caller.f_lasti) if code and not writes else None
        is_this_read = site and site.kind == "attribute" and site.name == name
        variables = caller.f_locals if code else {}
        if any(variables.get(each) is watched.value for each in caller.f_code.co_varnames):
            # Through `self` or another variable, a count is the object's state, and not of traces.
            self.facts.read |= {member_path(watched.source, name), watched.source.to("slot", name)}
        if writes and name != "__hash__":
            if _moves_on(watched, name):
                action = f"changes {with_article(type(watched.value).__name__)}"
                self.audit.each_call.append(Reason.EACH_CALL(action=action))
            if name == "__dict__":  # The journal would put the old values into the new dict.
                self.audit.each_call.append(Reason.EACH_CALL(action="replaces a __dict__"))
            self.journal.claim_attribute(place := member_path(watched.source, name), bool(code))
            self.journal.claim_attribute(watched.source.to("slot", name), False)
            if isinstance(module, ModuleType):
                namespace, path = kinds.instance_dict(module), watched.source.to("namespace")
                self.journal.save_entry(namespace, path, name, place, watched.role)
            elif self.journal.has_epilogue and _is_plain_store(watched, name, caller):
                self.journal.blind[id(watched.value), name] = None
                self._blind_attributes[watched.source, name, _WRITE] = None
                return
        chain = site.chain if site and is_this_read else _WRITE if writes else NO_CHAIN
        self._use(watched, name, chain, code)
        self._judge(caller)

    def _use(
        self,
        watched: WatchedObject,
        name: str,
        chain: Chain = NO_CHAIN,
        code: CodeType | None = None,
    ) -> None:
        if (watched.source, name, chain) in self._attributes:
            return
        self._attributes[watched.source, name, chain] = None
        if chain == NO_CHAIN:
            watched.names.add(name)
        if name == "__hash__":  # Some table may hold this very object.
            if not issubclass(type(watched.value), kinds.IMMUTABLE):
                self.facts.note(watched.source, "object", watched.value, watched.role)
        elif name in _EVERYTHING:
            self.reads.expose_whole(watched)
        else:
            self.worklist.fire([name])
            self.definitions.read_attribute(watched, name, chain, code)

    def touched_elsewhere(self, owner: object, name: str) -> None:
        if (watched := self.reads.watched.get(id(owner))) is not None and name[:2] != "__":
            in_dict = member_path(watched.source, name)
            self.journal.contested |= {in_dict, watched.source.to("slot", name)}

    # ---- Nested functions ----

    @_unwatched
    def adopt(self, coverage: Coverage | None, roots: Roots) -> None:
        """A specialized function inside this trace had a hit, and so did not run."""
        if coverage is None or coverage.is_blind:
            self.assume_everything()
        if coverage is None:
            self.audit.problems.append(Reason.CALLS_LOADED())
            return
        namespaces: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for code, module in coverage.codes:
            namespaces[id(code)] = getattr(sys.modules.get(module), "__dict__", {})
            if id(code) not in self.user_code:
                self._user_started(code, namespaces[id(code)])
        for number, (code, namespace) in coverage.library_code.items():
            if number not in self._library_code:
                self._library_code_started(code, namespace)
        self.worklist.fire(coverage.triggers)
        for code, site in coverage.library_sites:
            if site in self.stepped.get(id(code), ()):
                self._library_reached(code, site)
                self.worklist.drain()
        for code, site in coverage.sites:
            if site in self.stepped[id(code)]:
                self._user_reached(code, namespaces[id(code)], site)
                self.worklist.drain()
        for source, name, chain in coverage.attributes:
            self.worklist.drain()
            if watched := self.reads.watched.get(id(source.read(roots))):
                self._use(watched, name, chain)
        for source in coverage.wholes:
            self.keep(source.read(roots), False)
        for source, check in coverage.process:
            self.process.note(source, check)
        self._asks_identity |= coverage.asks_identity
        self.audit.problems += coverage.problems
        self.audit.each_call += coverage.each_call
        self.audit.unjudged.clear()
