"""Interrupts misses at one point after another, and checks what each interrupt leaves behind.

`LineHook` raises from a trace function, in this process. Python calls no such hook inside specjit's
own callbacks, so as a script this compiles specjit with a test before each statement instead:

    python tests/interrupts.py POINTS [SCENARIO ...]
"""

import ast
import builtins
import collections
import contextlib
import functools
import importlib.machinery
import json
import os
import random
import signal
import sys
import tempfile
import threading
import types
import warnings
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np

PACKAGE = str(Path(__file__).parents[1] / "specjit") + os.sep

# ---- Two ways to interrupt ----


class LineHook:
    """A point is a file and a line."""

    def __init__(self):
        self.counts, self.has_fired = collections.Counter(), False

    @contextlib.contextmanager
    def armed(self, point=None, visit=0):
        """Interrupt that visit of `point`. With none, count the visits of all."""
        self.counts, self.has_fired = collections.Counter(), False

        def on_line(frame, event, argument):
            if event == "line":
                self.counts[here := (frame.f_code.co_filename, frame.f_lineno)] += 1
                if here == point and self.counts[here] == visit:
                    self.has_fired = True
                    raise KeyboardInterrupt
            return on_line

        def on_call(frame, event, argument):
            file = frame.f_code.co_filename
            return on_line if (file == point[0] if point else file.startswith(PACKAGE)) else None

        # Under this directory, specjit would take them for part of the traced function.
        for hook in on_line, on_call:
            hook.__code__ = hook.__code__.replace(co_filename=PACKAGE + "hook")
        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


RUNTIME = """
def _visit_(number):
    counts[number] += 1
    if counts[number] == state.visit:
        state.has_fired = True
        raise_signal(SIGINT)

class _With_:
    def __init__(self, manager, number):
        self.manager, self.number = manager, number

    def __enter__(self):
        manager = self.manager  # As `self` is in the frame of a real `__enter__`.
        value = manager.__enter__()
        if _armed_[self.number]:
            _visit_(self.number)
        return value

    def __exit__(self, *exception):
        manager = self.manager
        if _armed_[self.number + 1]:
            _visit_(self.number + 1)
        return manager.__exit__(*exception)
"""


class Statements(ast.NodeTransformer):
    """A point comes before each statement, after each `__enter__` and before each `__exit__`."""

    def __init__(self):
        self.counts, self.has_fired, self.visit_number = collections.Counter(), False, 0
        self._points, self._armed, self._depth, self._file = [], [], 0, ""
        self._visits, self._state = collections.Counter(), types.SimpleNamespace()
        names = {"counts": self._visits, "state": self._state, "_armed_": self._armed}
        names.update(raise_signal=signal.raise_signal, SIGINT=signal.SIGINT)
        exec(compile(RUNTIME, PACKAGE + "hook", "exec"), names)
        vars(builtins).update({name: names[name] for name in ("_armed_", "_visit_", "_With_")})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader, get_code = importlib.machinery.SourceFileLoader, self._get_code
        plain = loader.get_code
        loader.get_code = lambda self, name: get_code(self.path) or plain(self, name)

    def _get_code(self, path):
        if path.startswith(PACKAGE):
            self._file = path
            tree = ast.fix_missing_locations(self.visit(ast.parse(Path(path).read_text())))
            return compile(tree, path, "exec", dont_inherit=True)

    def _point(self, node, *kind):
        self._points.append((self._file, node.lineno, *kind))
        self._armed.append(False)
        return ast.Constant(len(self._points) - 1)

    def _test(self, statement):
        number, load = self._point(statement), ast.Load()
        visit = ast.Expr(ast.Call(ast.Name("_visit_", load), [number], []))
        test = ast.If(ast.Subscript(ast.Name("_armed_", load), number, load), [visit], [])
        return ast.copy_location(test, statement)

    def generic_visit(self, node):
        if isinstance(node, ast.expr):
            return node
        self._depth += (is_function := isinstance(node, ast.FunctionDef))
        super().generic_visit(node)
        for field in ("body", "orelse", "finalbody") if self._depth else ():
            block = getattr(node, field, [])
            # ctypes cannot report a failure that comes before this callback's `try`.
            if block and getattr(node, "name", "") != "get_buffer":
                block[:] = [each for old in block for each in (self._test(old), old)]
        for at, item in enumerate(node.items if self._depth and type(node) is ast.With else ()):
            number, _ = self._point(node, at, "enter"), self._point(node, at, "exit")
            item.context_expr = ast.Call(
                ast.Name("_With_", ast.Load()), [item.context_expr, number], []
            )
        self._depth -= is_function
        return node

    @contextlib.contextmanager
    def armed(self, point=None, visit=0):
        self._visits.clear()
        self._state.visit, self._state.has_fired = visit, False
        if point:
            self._armed[self._points.index(point)] = True
        else:
            self._armed[:] = [True] * len(self._armed)
        try:
            yield
        finally:
            self._armed[:] = [False] * len(self._armed)
            self.has_fired = self._state.has_fired
            self.counts = {self._points[number]: n for number, n in self._visits.items()}


# ---- The misses ----

X = np.arange(1.0, 6.0, dtype=np.float32)
LIBRARY = types.ModuleType("settings")
LIBRARY.offset = 1.0


class Config:
    def __init__(self):
        self.gain, self.weights = 2.0, jnp.asarray(X)

    def change(self):
        self.gain += 1
        self.weights = jnp.asarray(X * self.gain)


@functools.cache
def cached_ones(config):
    return jnp.ones(5)


def scale(config, x):
    return x * config.gain + LIBRARY.offset


def swallow(config, x):
    try:
        return scale(config, x)
    except KeyboardInterrupt:
        return x * 0


def write_and_restore(config, x):
    config.scratch = x * cached_ones(config)
    result = config.scratch * config.gain
    del config.scratch
    return result


def choose(config, x):
    return x * config.gain * (1 + int(x[0] > 0))


def loop(config, x):
    while x.sum() < 100:
        x = x * config.gain if x[0] > 2 else x + 1
    return x


def mean(config, x):
    return x.sum() / len(x) * config.gain


def mask(config, x):
    return x[x > 2].sum() * config.gain


def weigh(config, x):
    return x * config.weights + np.asarray(CONSTANT)


def call_inner(config, x):
    return specjit.specialize(copy_of(scale))(config, x) + 1


def to_numpy(config, x):
    return np.sort(x) * config.gain


def copy_of(function):
    """Programs are kept with the plain function."""
    return types.FunctionType(function.__code__, function.__globals__)


def new_store():
    os.makedirs(home := os.environ["XDG_CACHE_HOME"], exist_ok=True)
    specjit.set_cache_dir(directory := tempfile.mkdtemp(dir=home))
    return directory


class Scenario:
    """`call` misses. After `change`, it has another result and misses again."""

    def __init__(self, function, inputs=(X,), warm=0, **options):
        self.config, self.plain, self.inputs, self.options = Config(), function, inputs, options
        self.function = specjit.specialize(copy_of(function), **options)
        for _ in range(warm):
            self.call()
            self.config.change()

    def call(self):
        return [self.function(self.config, x) for x in self.inputs]

    def expected(self):
        return [self.plain(self.config, jnp.asarray(x)) for x in self.inputs]

    def change(self):
        self.config.change()

    def fallbacks(self):
        return specjit.stats(self.function).fallbacks


class Eager(Scenario):
    def fallbacks(self):
        return 0


class Stored(Scenario):
    def __init__(self, function, **options):
        self.directory = new_store()
        super().__init__(function, persist=True, **options)

    def change(self):
        """A new function finds only what is on disk."""
        self.function = specjit.specialize(copy_of(self.plain), **self.options)
        np.testing.assert_allclose(self.call(), self.expected())
        super().change()


class Loaded(Stored):
    def __init__(self, function):
        super().__init__(function)
        self.call()
        self.function = specjit.specialize(copy_of(function), **self.options)


class Lax(Scenario):
    def __init__(self):
        self.config, self.plain, self.inputs = Config(), scale, (X,)
        specjit.lax.cond._primitive.cache_clear()
        specjit.lax.cond.success_cache.clear()
        self.function = lambda config, x: specjit.lax.cond(
            True, lambda x: scale(config, x), lambda x: x, x
        )

    def fallbacks(self):
        return len(specjit.lax.cond.success_cache)


class Jitted(Scenario):
    def __init__(self):
        new_store()
        specjit.enable()
        self.config, self.plain, self.inputs = Config(), scale, (X,)
        self._jit()

    def _jit(self):
        config = self.config
        jitted = jax.jit(lambda x: scale(config, x))
        self.function = lambda _, x: jitted(x)

    def change(self):
        self._jit()
        np.testing.assert_allclose(self.call(), self.expected())
        super().change()
        self._jit()

    def fallbacks(self):
        return 0


SCENARIOS = {
    "plain": lambda: Scenario(scale, (X, X)),
    "swallowed": lambda: Scenario(swallow),
    "writes": lambda: Scenario(write_and_restore),
    "eviction": lambda: Scenario(scale, warm=1, maxsize=1),
    "lifting": lambda: Scenario(weigh, warm=1),
    "guards": lambda: Scenario(choose, (X, -X)),
    "lax": Lax,
    "jit": Jitted,
    "stored": lambda: Stored(scale),
    "loaded": lambda: Loaded(scale),
    "nested": lambda: Scenario(call_inner),
    "eager": lambda: Eager(to_numpy),
    "buckets": lambda: Scenario(scale, buckets=specjit.Bucket({"x": 0}, out_axes=0)),
    "lengths": lambda: Scenario(mean, dynamic={"x": 0}),
    "mask": lambda: Scenario(mask),
    "loop": lambda: Scenario(loop),
}

# ---- What must be as it was ----


def load():
    """Not at the top, since `Statements` has to come first."""
    global specjit, CONSTANT, _cleanup, array_reads, context, Patch
    import specjit
    import specjit.lax
    from specjit._ground.jax_api import array_reads, context
    from specjit._ground.jax_api.patch import Patch
    from specjit._ground.python import cleanup as _cleanup

    CONSTANT = jnp.ones(5)
    specjit.specialize(scale)


def _ours(kind):
    modules = [module for name, module in sys.modules.items() if name.startswith("specjit.")]
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if issubclass(type(value), kind)]


class State:
    def __init__(self):
        self._threads = [each for each in _ours(threading.local) if hasattr(each, "__dict__")]
        self._threads = [each for each in self._threads if type(each) is not threading.local]
        self._patched = [target[:2] for patch in _ours(Patch) for target in patch._targets]

    def __call__(self):
        ignored = "interrupts", "recoveries", "_seconds", "load_saves"
        threads = [
            (name, copy.copy() if isinstance(copy := getattr(each, name), dict) else copy)
            for each in self._threads
            for name in dir(each)
            if name[:2] != "__" and name not in ignored and not callable(getattr(each, name))
        ]
        tools = [sys.monitoring.get_tool(n) for n in range(6)] if hasattr(sys, "monitoring") else []
        return {
            "threads": threads,
            "patches": [vars(owner).get(name) for owner, name in self._patched],
            "patched code": jnp.nonzero.__code__,
            "holds": set(_cleanup._installations),
            "classes": [dict(vars(each)) for each in (Config, array_reads.ConcreteArray)],
            "buffer slot": array_reads._slot and array_reads._slot[0].value,
            "modules": (type(LIBRARY), type(sys.modules[__name__])),
            "tools": (tools, dict(sys.modules["specjit._ground.facts.monitoring"].everywhere)),
            "streams": ["write" in getattr(s, "__dict__", ()) for s in (sys.stdout, sys.stderr)],
            "jax": (context.trace_context(), context.occasion(), context.at_top_level()),
            "jax's checks": (jax.config.jax_transfer_guard_device_to_host, jax.debug_nans.value),
            "others": (np.geterr(), list(warnings.filters)),
            "locks": [ref for ref in list(_cleanup._short_locks) if ref() and ref()._is_owned()],
        }


def _check_locks(scenario):
    if dispatcher := getattr(scenario.function, "_dispatcher", None):
        assert not dispatcher._pending
        for entry in dispatcher._cache.entries():
            lock = getattr(entry.specialization, "_lock", None)
            assert not (lock and lock._is_owned())
    if isinstance(scenario, Stored):
        for path in Path(scenario.directory).rglob("*.lock"):
            with open(path, "ab") as file:
                assert filelock.lock_descriptor(file.fileno(), blocking=False), "a file is locked"


def interrupt(injector, state, make, point, visit):
    scenario = make()
    before, attributes, expected = state(), dict(vars(scenario.config)), scenario.expected()
    cached_ones.cache_clear()
    kept, result = [], None
    with injector.armed(point, visit):
        tracer = sys.gettrace()
        try:
            result = scenario.call()
        except KeyboardInterrupt as error:
            kept.append(error)  # As a REPL keeps it, with all its frames.
        assert sys.gettrace() in (tracer, None)
    if result is not None and scenario.plain is not swallow:
        np.testing.assert_allclose(result, expected, 1e-5)
    for _ in "with the traceback", "without":
        changed = [name for name, now in state().items() if now != before[name]]
        assert not changed, f"changed: {changed}"
        assert vars(scenario.config).keys() == attributes.keys(), "the argument has changed"
        _check_locks(scenario)
        kept.clear()
    np.testing.assert_allclose(scenario.call(), expected, 1e-5)
    scenario.change()
    np.testing.assert_allclose(scenario.call(), scenario.expected(), 1e-5)
    assert not scenario.fallbacks()


def sweep(injector, names, most=None):
    """Interrupt each point once, in the first scenario that has it, or a sample of `most` in each.

    Gives the number of interrupts. It stops at the first failure, which may spoil the process.
    """
    load()
    seen, fired, chance = set(), 0, random.Random(os.environ.get("SPECJIT_TEST_SEED", "0"))
    for name in names:
        make = SCENARIOS[name]
        make().call()  # This fills the caches, and so takes a way that no later call does.
        scenario = make()
        with injector.armed():
            scenario.call()
        counts, state = dict(injector.counts), State()
        points = sorted(counts.keys() - seen)
        if name in ("swallowed", "writes"):  # The same lines have other effects here.
            points = sorted(each for each in counts if _is_in_the_trace(each))
        seen.update(points)
        for point in chance.sample(points, min(most or len(points), len(points))):
            visit = chance.choice([1, counts[point], chance.randint(1, counts[point])])
            try:
                interrupt(injector, state, make, point, visit)
            except BaseException as error:
                raise AssertionError(f"{name}, after visit {visit} of {point}") from error
            fired += injector.has_fired
        print(f"{name}: {len(points)} points", flush=True)
        specjit.disable()
    return fired


def _is_in_the_trace(point):
    return point[0].endswith(("hooks.py", "monitoring.py", "writes.py", "trace.py", "trials.py"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        warnings.simplefilter("ignore")
        # The same few programs are compiled over and over.
        jax.config.update("jax_compilation_cache_dir", directory + "/jax")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        most = None if sys.argv[1] == "all" else int(sys.argv[1])
        print(json.dumps(sweep(Statements(), sys.argv[2:] or SCENARIOS, most)))
