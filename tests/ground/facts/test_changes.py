"""A change to what a trace read is never missed, and going back is a hit."""

import collections
import concurrent.futures
import copy
import dataclasses
import decimal
import enum
import functools
import operator
import pickle
import sys
import threading
import types
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_same, check

import specjit
from specjit import Bucket, lax, specialize

x = jnp.arange(1.0, 4.0)


@dataclasses.dataclass
class Config:
    depth: int = 4
    name: str = "run"

    @property
    def width(self):
        return self.depth * 2


class Slotted:
    __slots__ = ("depth", "name")

    def __init__(self):
        self.depth = 4


class Forwarding:
    def __init__(self):
        object.__setattr__(self, "inner", Config())

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


class Doubling(Slotted):
    __slots__ = ()

    def __getattribute__(self, name):
        found = object.__getattribute__(self, name)
        return found * 2 if name == "depth" else found


class Hiding:
    __dict__ = property(lambda self: {})

    def __init__(self):
        self.depth = 4


class Sub(Config):
    @property
    def width(self):
        return super().width


def matched(config):
    match config:
        case Config(4):
            return 1
    return 2


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Config, lambda c: c.depth),
        (Config, lambda c: c.width),
        (Config, lambda c: vars(c)["depth"]),
        (Config, lambda c: dataclasses.asdict(c)["depth"]),
        (Config, lambda c: dataclasses.astuple(c)[0]),
        (Config, lambda c: dataclasses.replace(c, name="b").depth),
        (Config, lambda c: copy.copy(c).depth),
        (Config, lambda c: copy.deepcopy(c).depth),
        (Config, lambda c: sum(pickle.dumps(c))),
        (Config, lambda c: sum(repr(c).encode())),
        (Config, lambda c: int("{0.depth}".format(c))),  # noqa: UP030, UP032
        (Config, lambda c: c == Config()),
        (Config, lambda c: object.__getattribute__(c, "depth")),
        (Config, lambda c: c.__getstate__()["depth"]),
        (Config, matched),
        (Sub, lambda c: c.width),
        (Slotted, lambda c: c.depth),
        (Slotted, lambda c: copy.copy(c).depth),
        (Slotted, lambda c: Slotted.depth.__get__(c)),
        (Forwarding, lambda c: c.depth),
        (Doubling, lambda c: c.depth),
        (Hiding, lambda c: c.depth),
        (lambda: types.SimpleNamespace(depth=4), lambda c: c.depth),
        (lambda: types.SimpleNamespace(depth=4), lambda c: vars(c)["depth"]),
    ],
)
@pytest.mark.parametrize("place", ["static", "leaf", "closure"])
def test_each_way_to_read_an_attribute(make, read, place, events):
    config = make()
    f, arguments = {
        "static": (specialize(lambda x, c: x * read(c), static="c"), [config]),
        "leaf": (specialize(lambda x, tree: x * read(tree["c"])), [{"c": config}]),
        "closure": (specialize(lambda x: x * read(config)), []),
    }[place]
    for depth in 4, 6, 4, 6:
        config.depth = depth
        check(f, x, *arguments)
    assert (events.compiles("<lambda>"), specjit.stats(f).misses) == (2, 2)


SOURCE = """
import collections, contextvars, functools, importlib, logging, sys, threading, types
import decimal, enum, os
from concurrent import futures
(log := logging.getLogger("notebook")).setLevel(20)
import jax, jax.numpy as jnp, numpy as np
LR, STATE, SIZES, TABLE, NAMES = 2.0, {"lr": 2.0}, [2, 3], np.ones(3), {"a"}
settings = types.ModuleType("settings")
settings.rate = 2.0
class Base:
    scale = 2.0
    def method(self): return 2.0
class Layer(Base): pass
layer = Layer()
class Kind(enum.Enum):
    A = [2.0]
@functools.cache
def cached_layer(): return Layer()
def helper(): return 2.0
def indirect(): return LR
def defaulted(k=2.0, *, j=1.0): return k * j
def make():
    k = 2.0
    def get(): return k
    def put(value):
        nonlocal k
        k = value
    return get, put
get, put = make()
@jax.jit
def jitted(x): return x * LR
jitted.gain = 2.0
@functools.lru_cache
def warm(): return layer.scale
warm()
local, variable = threading.local(), contextvars.ContextVar("variable", default=2.0)
local.rate = 2.0
@jax.custom_vjp
def custom(x): return x * 1.0
custom.defvjp(lambda x: (x, None), lambda _, g: (g * LR,))
"""
CHANGES = [
    ("LR", "LR = 3.0"),
    ("(type(LR) is int)", "LR = 2"),
    ("indirect()", "LR = 3.0"),
    ("sum(LR for _ in range(2))", "LR = 3.0"),
    ("globals()['LR']", "LR = 3.0"),
    ("STATE['lr']", "STATE['lr'] = 3.0"),
    ("STATE.get('more', 1)", "STATE['more'] = 3.0"),
    ("('more' in STATE)", "STATE['more'] = 3.0"),
    ("sum(STATE.values())", "STATE['more'] = 3.0"),
    ("SIZES[-1]", "SIZES.append(5)"),
    ("len(SIZES)", "SIZES.append(5)"),
    ("('b' in NAMES)", "NAMES.add('b')"),
    ("TABLE", "TABLE[1] = 5"),
    ("settings.rate", "settings.rate = 3.0"),
    ("hasattr(settings, 'USE')", "settings.USE = True"),
    ("hasattr(layer, 'use')", "layer.use = True"),
    ("hasattr(layer, 'use')", "Base.use = True"),
    ("layer.scale", "Base.scale = 3.0"),
    ("layer.scale", "Layer.scale = 3.0"),
    ("layer.scale", "layer.scale = 3.0"),
    ("Layer.scale", "Base.scale = 3.0"),
    ("Layer().scale", "Base.scale = 3.0"),
    ("layer.method()", "Base.method = lambda self: 3.0"),
    ("layer.method()", "Layer.method = lambda self: 3.0"),
    ("layer.method()", "layer.method = lambda: 3.0"),
    ("Layer().method()", "Layer.method = lambda self: 3.0"),
    ("helper()", "def helper(): return 3.0"),
    ("helper()", "helper.__code__ = (lambda: 3.0).__code__"),
    ("defaulted()", "defaulted.__defaults__ = (3.0,)"),
    ("defaulted()", "defaulted.__kwdefaults__['j'] = 3.0"),
    ("get()", "put(3.0)"),
    ("jitted.gain", "jitted.gain = 3.0"),
    ("getattr(helper, 'gain', 2.0)", "helper.gain = 3.0"),
    ("warm()", "layer.scale = 3.0; warm.cache_clear()"),
    ("warm()", "layer.scale = 3.0; warm.cache_clear(); warm()"),
    ("local.rate", "local.rate = 3.0"),
    ("variable.get()", "variable.set(3.0)"),
    ("sys.modules[__name__].LR", "LR = 3.0"),
    ("importlib.import_module('notebook').helper()", "def helper(): return 3.0"),
    ("log.isEnabledFor(10)", "log.setLevel(10)"),
    ("log.level", "log.setLevel(10)"),
    ("logging.getLogger('notebook').level", "log.setLevel(10)"),
    ("float(decimal.Decimal(1) / 3)", "decimal.getcontext().prec = 2"),
    ("len(os.environ.copy().get('NOTEBOOK'))", "os.environ['NOTEBOOK'] = 'longer'"),
    ("('notebook2' in sys.modules)", "sys.modules['notebook2'] = settings"),
    ("Kind['A'].value[0]", "Kind.A.value[0] = 3.0"),
    ("cached_layer().scale", "cached_layer().scale = 3.0"),
    ("sys._getframe().f_globals['LR']", "LR = 3.0"),
    ("[*futures.ThreadPoolExecutor(1).map(lambda _: indirect(), [0])][0]", "LR = 3.0"),
    ("abs(-2.0)", "abs = lambda v: 3.0"),
    ("jax.grad(lambda v: custom(v).sum())(x)", "LR = 3.0"),
]


@pytest.fixture
def notebook(monkeypatch):
    module = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", module)
    monkeypatch.setenv("NOTEBOOK", "on")
    exec(SOURCE, vars(module))
    with decimal.localcontext():
        yield vars(module)
    sys.modules.pop("notebook2", None)


@pytest.mark.parametrize(("read", "change"), CHANGES)
def test_each_kind_of_change(notebook, read, change):
    plain = eval(f"lambda x: x * {read}", notebook)
    inner = specialize(plain)
    callers = [inner, specialize(lambda x: inner(x)), lambda x: lax.cond(True, plain, plain, x)]
    before = plain(x)
    for _ in range(2):
        for caller in callers * 4:
            assert_same(caller(x), plain(x))
        exec(change, notebook)
    assert not np.array_equal(before, plain(x))


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("WEIGHTS['aux']", "WEIGHTS['aux'] = 3.0"),
        ("STATE.setdefault('new', 2.0)", "STATE['new'] = 3.0"),
        ("memoized()", "STATE['memo'] = 3.0"),
        ("cached_layer().scale", "cached_layer().scale = 3.0"),
        ("(SIZES.append(0) or SIZES[0])", "SIZES[0] = 3"),
    ],
)
def test_what_a_trace_fills_in_and_reads(notebook, read, change):
    more = """if True:
        WEIGHTS = collections.defaultdict(lambda: 2.0)
        def memoized():
            if "memo" not in STATE:
                STATE["memo"] = 2.0
            return STATE["memo"]
    """
    exec(more, notebook)
    f = specialize(eval(f"lambda x: x * {read}", notebook))
    assert_same([f(x), f(x), f(x)], [x * 2] * 3)
    assert specjit.stats(f).misses <= 2
    exec(change, notebook)
    assert_same(f(x), x * 3)


def test_a_lazy_property_that_replaces_itself():
    class Element:
        @property
        def radius(self):
            Element.radius = 2.0
            return self.radius

    iron = Element()
    f = specialize(lambda x: x * float(getattr(iron, "radius")))  # noqa: B009
    assert_same([f(x), f(x)], [x * 2] * 2)
    iron.radius = 3.0
    assert_same(f(x), x * 3)


def sharded(f):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], ("d",)), jax.P("d"))
    return lambda x: f(jax.device_put(x, sharding))


def in_a_thread(f):
    def call(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(f, x).result()

    return call


@pytest.mark.parametrize(
    "around",
    [lambda f: f, lambda f: jax.grad(lambda x: f(x).sum()), jax.vmap, sharded, in_a_thread],
)
@pytest.mark.parametrize(
    "options", [{}, {"persist": True}, {"buckets": Bucket({"x": 0}, out_axes=0)}]
)
def test_with_other_features(notebook, around, options):
    plain = eval("lambda x: x * indirect()", notebook)
    f, argument = specialize(plain, **options), jnp.stack([x] * 3)
    for rate in 2.0, 3.0, 2.0:
        notebook["LR"] = rate
        for _ in range(3):
            assert_same(around(f)(argument), around(plain)(argument))


@pytest.mark.parametrize("persist", [False, True])
def test_each_guarded_path_has_its_own_facts(notebook, persist):
    plain = eval("lambda x: x * LR if x.sum() > 0 else x * STATE['lr']", notebook)
    f = specialize(plain, persist=persist)
    for change in "", "LR = 3.0", "STATE['lr'] = 5.0", "LR = 2.0":
        exec(change, notebook)
        for sign in 1, -1, 1:
            check(f, sign * x), check(specialize(plain, persist=persist), sign * x)


def test_a_jitted_helper_runs_again(notebook):
    f = specialize(eval("lambda x: jitted(x)", notebook))
    notebook["jitted"](x), f(x)
    notebook["LR"] = 3.0
    assert_same(f(x), x * 3)


@pytest.mark.parametrize("kind", [float, jnp.float32])
@pytest.mark.parametrize("outer", [lambda f: f, specialize])
def test_a_backward_rule_that_runs_after_the_trace(notebook, kind, outer):
    gradient = outer(jax.grad(specialize(eval("lambda x: custom(x).sum()", notebook))))
    for rate in range(1, 5):
        notebook["LR"] = kind(rate)
        assert gradient(x).tolist() == [rate] * 3


def test_a_batching_rule_that_runs_after_the_trace():
    config, identity = Config(), jax.custom_batching.custom_vmap(lambda x: x)
    identity.def_vmap(lambda size, batched, x: (x * config.depth, batched[0]))
    f = jax.vmap(specialize(lambda x: identity(x)))
    for config.depth in 4, 6:
        assert_same(f(x), x * config.depth)


def test_what_the_functions_in_a_train_state_read():
    class Net(nn.Module):
        config: Config

        def __call__(self, x):
            return x * self.config.depth

    rates, config = Config(), Config()
    tx = optax.chain(optax.clip(9), optax.sgd(lambda step: rates.depth))
    state = TrainState.create(apply_fn=Net(config).apply, params={"w": x}, tx=tx)
    f = specialize(lambda state: state.apply_gradients(grads={"w": state.apply_fn({}, x)}))
    for rates.depth, config.depth, config.run in (
        (1, 1, "a"),
        (2, 1, "b"),
        (2, 2, "c"),
        (2, 2, "d"),
    ):
        check(f, state)
    assert specjit.stats(f).misses == 3


def test_a_change_to_a_function_in_an_argument_is_not_dropped():
    def count(config, x):
        config.depth.calls += 1
        return x

    config = Config(lambda: None)
    config.depth.calls, f = 0, specialize(count)
    f(config, x), f(config, x), f(config, x)
    assert (config.depth.calls, specjit.stats(f).compiles) == (3, 1)


def test_mutable_objects_in_tree_metadata():
    class InNnx(nnx.Module):
        def __init__(self, config):
            self.config, self.w = config, nnx.Param(x)

    class InEquinox(eqx.Module):
        config: Config = eqx.field(static=True)

    for make in InNnx, InEquinox:
        f, module = specialize(lambda m, x: x * m.config.depth), make(config := Config())
        for config.depth in 4, 6, 4:
            check(f, module, x)
        assert specjit.stats(f).compiles == 2


def test_two_objects_are_told_from_one():
    f, first = specialize(lambda x, a, b: x * (a is b) + a.depth + b.depth), Config()
    for second in first, Config(), first:
        check(f, x, first, second)


def test_a_dict_keyed_by_id():
    first, second = Config(1), Config(2)
    holder = types.SimpleNamespace(item=first, index={id(first): 5.0, id(second): 7.0})
    f = specialize(lambda x: x * holder.index[id(holder.item)] + holder.item.depth)
    for holder.item in first, second:
        check(f, x)


class Mode(enum.Enum):
    A = 1


@pytest.mark.parametrize(
    "values",
    [
        (1, True, 1.0),
        (0.0, -0.0),
        ([1], (1,), collections.deque([1])),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({1: 0}, {True: 0}),
        (Mode.A, 1),
        (np.zeros(2), np.zeros((1, 2)), np.zeros(2, "i8")),
        (functools.partial(max, 1), functools.partial(max, 2)),
        (jnp.sin, jnp.cos, jax.nn.relu, jnp.add),
    ],
)
def test_values_that_look_alike(values):
    config = Config()
    f = specialize(lambda x: x * sum(repr(config.depth).encode()) + repr(config.depth).find("a"))
    for config.depth in values * 2:
        check(f, x)


def test_explain_gives_the_path_and_both_values():
    class Model:
        def __init__(self):
            self.config = Config()

        @specialize
        def apply(self, x):
            return x * self.config.depth

    (model := Model()).apply(x)
    model.config.depth = 6
    model.apply(x)
    assert specjit.explain(Model.apply).endswith("self.config.depth: 4 -> 6")


def test_a_change_by_another_thread_during_the_trace_is_kept_and_seen():
    config, reached, changed = Config(), threading.Event(), threading.Event()

    def plain(x, config):
        depth = config.depth
        reached.set(), changed.wait(60)
        return x * depth

    f = specialize(plain, static="config", auto=False)  # So the trace itself waits.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        call = pool.submit(f, x, config)
        reached.wait(60)
        config.depth = 6
        changed.set()
        assert_same(call.result(), x * 4)
    assert_same(f(x, config), x * 6)


def test_one_trace_does_not_wait_for_another():
    together, config = threading.Barrier(2, timeout=60), Config()
    wait = functools.partial(threading.Barrier.wait, together)

    def call(k):
        return specialize(lambda x: (wait(), x * config.depth * k)[1], auto=False)(x)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(call, (1, 2))), [x * 4, x * 8])


def test_classes_are_left_as_they_were_after_an_interrupt():
    def interrupted(x, config):
        raise KeyboardInterrupt(config.depth)

    before = dict(vars(Config)), sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        specialize(interrupted)(x, Config())
    assert (dict(vars(Config)), sys.gettrace()) == before


@pytest.mark.parametrize("pick", [max, operator.itemgetter(-1)])
@pytest.mark.parametrize("rebinds", [True, False])
def test_a_queue_that_the_trace_drains(rebinds, pick):
    class Registry:
        def __init__(self):
            self.pending, self.resolved = [], []

        def latest(self):
            if self.pending:
                self.resolved.extend(self.pending)
                if rebinds:
                    self.pending = []
                else:
                    self.pending.clear()
            return pick(self.resolved)

    registry = Registry()
    scale = specjit.specialize(lambda x: x * registry.latest(), fallback=False)
    for factor in 1.0, 2.0, 3.0, 4.0:
        registry.pending.append(factor)
        assert scale(jnp.ones(())) == scale(jnp.ones(())) == factor
    assert specjit.stats(scale).compiles <= 4


def test_a_value_that_is_computed_again_after_a_flag_is_raised():
    class Lazy:
        is_dirty, total, parts = False, 0.0, None

        def value(self):
            if self.is_dirty:
                self.total, self.parts, self.is_dirty = self.total + sum(self.parts), None, False
            return self.total

    lazy = Lazy()
    scale = specjit.specialize(lambda x: x * lazy.value(), fallback=False)
    for total in 3.0, 6.0, 9.0:
        lazy.parts, lazy.is_dirty = [1.0, 2.0], True
        assert scale(jnp.ones(())) == scale(jnp.ones(())) == total
    assert specjit.stats(scale).misses == 3


class Nested:
    """Keeps its entries as configuration libraries do, where no instruction names them."""

    def __init__(self, **entries):
        self.__dict__["_content"] = entries

    def __getattr__(self, name):
        return self.__dict__["_content"].get(name)

    def __setattr__(self, name, value):
        self.__dict__["_content"][name] = value


def fill_in(config, default):
    if config.scale is None:
        config.scale = default


def raise_to(config, default):
    config.scale = max(config.scale or 0.0, float(default))


def set_up_once(config, default):
    if not config.ready:
        config.scale, config.ready = default, True


@pytest.mark.parametrize("default", [2.0, 2])
@pytest.mark.parametrize("write", [fill_in, raise_to, set_up_once])
@pytest.mark.parametrize("kind", [Nested, type("Plain", (types.SimpleNamespace,), {})])
def test_a_setting_that_the_trace_wrote_is_changed_later(kind, write, default):
    config = kind(scale=None if write is fill_in else 1.0, ready=False)
    f = specialize(lambda x: write(config, default) or x * config.scale, fallback=False)
    assert f(jnp.ones(())) == f(jnp.ones(())) == 2
    config.scale = 7.0
    assert f(jnp.ones(())) == f(jnp.ones(())) == 7
    assert specjit.stats(f).misses <= 3


@pytest.mark.parametrize(
    "statement", ["if 1 not in sizes: sizes.append(1)", "sizes.extend([1] * (2 - len(sizes)))"]
)
def test_a_list_that_the_trace_fills_up_is_changed_later(statement):
    exec(f"def f(x):\n    {statement}\n    return x * sum(sizes)", names := {})
    f = specialize(names["f"], fallback=False)
    for size in 3, 5, 7:
        names["sizes"] = [size]
        assert_same((f(x), f(x)), (x * (size + 1),) * 2)
    assert specjit.stats(f).compiles <= 3


def test_scratch_that_each_call_assigns_first_is_no_fact():
    scratch, last = type("Scratch", (), {"rows": 0, "name": ""})(), {"shape": None}

    def f(x):
        scratch.rows, scratch.name = len(x), f"{len(x)} rows"
        last.update(shape=x.shape)
        return x / scratch.rows

    g = specialize(f)
    for rows in 3, 2, 3, 2, 3, 2:
        assert_same(g(jnp.ones(rows)), jnp.ones(rows) / rows)
    assert specjit.stats(g).misses == 2


def test_an_argument_is_not_probed_through_its_own_getattr():
    class Lazy:
        scale, lookups = 2.0, None

        def __getattr__(self, name):
            self.lookups = {name: True}
            raise AttributeError(name)

    f, config = specialize(lambda x, config: x * vars(config).get("scale", 2.0)), Lazy()
    assert f(1.0, config) == f(1.0, config) == 2
    assert (specjit.stats(f).misses, vars(config)) == (1, {})


@pytest.mark.parametrize(
    ("start", "statement"),
    [
        ("0.0", "total += 0.5"),
        ("0.0", "total = total * 0.5 + len(x)"),
        ("0", "total -= 1"),
        ("''", "total += 'x'"),
        ("()", "total += (x.shape,)"),
        ("set()", "total.add(x.shape)"),
        ("collections.deque(maxlen=3)", "total.append(x.shape)"),
        ("{'all': 0.0}", "key = 'all'; total[key] = total.get(key) + 0.5"),
        ("type('Timer', (), {})(); total.seconds = 0.0", "total.seconds += 0.5"),
        ("{}", "total['f'] = total.get('f', 0) + 1"),
        ("collections.Counter()", "total[f.__name__] += 1"),
        ("{'in': {}}", "total['in']['f'] = total['in'].get('f', 0) + 2; out = {}; out['f'] = 1"),
        ("type('Counts', (), {'traces': 0})()", "total.traces += 1"),
    ],
)
def test_a_tally_is_no_fact(start, statement):
    source = f"total = {start}\ndef f(x):\n    global total\n    {statement}\n    return x + 1"
    exec(source, names := {"collections": collections, "np": np})
    f = specialize(names["f"])
    for rows in 2, 3, 2, 3, 2, 3:
        assert_same(f(jnp.ones(rows)), jnp.ones(rows) + 1)
    assert specjit.stats(f).misses == 2


@pytest.mark.parametrize("count", ["", "counts['f'] += 1", "config[f.__name__] += 1"])
@pytest.mark.parametrize(
    ("start", "statement"),
    [
        ({}, "if 'k' not in config: config['k'] = len(x) - 1"),
        ({}, "config.setdefault('k', 2)"),
        ({}, "if 'k' not in config: config |= {'k': 2}"),
        ({"k": 0}, "if config['k'] == 0: config['k'] = 2"),
        ({"k": 1}, "config['k'] = max(config['k'], 2)"),
        ({"k": 0.0}, "if not config['k']: config['k'] = other['k'] * 2"),
        ({"k": 1}, "if config['k'] < 2: config['k'] += 1"),
        ({"k": 8}, "while config['k'] > 5: config['k'] //= 4"),
        ({"k": 1}, "config['k'] += max(2 - config['k'], 0)"),
        ({"k": 12}, "config['k'] %= 10"),
        ({"k": 2.5}, "config['k'] = config['k'] // 1 * 1"),
        ({"k": 1}, "if other.get('k') and config['k'] in (0, 1): config['k'] += 1"),
        ({"k": 1}, "_, short = 0, max(2 - config['k'], 0); config['k'] += short"),
        ({"k": 1}, "for key in other: config[key] = max(config[key], 2)"),
    ],
)
@pytest.mark.parametrize("kind", [dict, collections.Counter])
def test_a_setting_that_is_filled_in_beside_a_count_is_changed_later(kind, start, statement, count):
    body = f"global config; {count}\n    {statement}\n    return x * config['k']"
    names = {"config": kind(start, f=0), "counts": collections.Counter(), "other": {"k": 1}}
    exec(f"def f(x):\n    {body}", names)
    f = specialize(names["f"], fallback=False)
    assert_same(f(x), x * 2)
    for names["config"]["k"] in 3, 4, 5:
        assert_same(f(x), x * names["config"]["k"])


@pytest.mark.parametrize("persist", [False, True])
def test_partials_that_differ_in_an_array_given_by_keyword(persist):
    def scaled(x, scale):
        return x * scale

    wrappers = [jax.tree_util.Partial(scaled, scale=x * k) for k in (2, 5)]
    with specjit.max_compiles(1):
        for plain in wrappers:
            assert_same(specialize(plain, persist=persist, fallback=False)(x), plain(x))


@pytest.mark.parametrize("static", [(), ("first", "last")])
@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p.func, "__defaults__", (3.0, "sin", "sin")),
        lambda p: setattr(p.func, "__defaults__", (2.0, "cos", "sin")),
        lambda p: p.func.__kwdefaults__.update(shift=2.0),
        lambda p: p.func.__kwdefaults__.update(last="cos"),
    ],
)
def test_a_default_that_is_replaced(change, static):
    def plain(x, scale=2.0, first="sin", second="sin", *, shift=1.0, last="sin"):
        return getattr(jnp, last)(getattr(jnp, second)(getattr(jnp, first)(x * scale))) + shift

    bound = functools.partial(plain, second="tan")
    pairs = [(specialize(each, static=static, fallback=False), each) for each in (plain, bound)]
    for step in lambda p: None, change, lambda p: p.keywords.update(second="cos"):
        step(bound)
        for f, each in pairs:
            assert_same((f(x), f(x, first="sin")), (each(x), each(x, first="sin")))


@pytest.mark.parametrize("make", [mock.MagicMock, lambda: mock.create_autospec(lambda shape: 0)])
def test_a_mock_that_spies_on_traces(make):
    spy = make()
    f = specialize(lambda x: (spy(x.shape), x * 2)[1], fallback=False)
    assert_same((f(x), f(x)), (x * 2, x * 2))
    assert spy.call_count == specjit.stats(f).compiles == 1


def test_a_partial_with_a_call_of_its_own():
    class Shifted(functools.partial):
        def __call__(self, x):
            return super().__call__(x) + 1

    plain = Shifted(lambda x, mode: getattr(jnp, mode)(x), mode="sin")
    assert_same(specialize(plain, fallback=False)(x), plain(x))


@pytest.mark.parametrize("persist", [False, True])
def test_a_class_whose_module_is_none(persist):
    config = type("Config", (), {"__module__": None, "scale": 2.0})()
    f = specialize(lambda x, given: x * config.scale * given.scale, persist=persist)
    for config.scale in 2.0, 3.0:
        assert f(1.0, config) == f(1.0, config) == config.scale**2
    assert specjit.stats(f).misses == 2
