"""The cost of a hit that has facts to check."""

import dataclasses
import enum
import functools
import operator
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import workloads
from flax.training.train_state import TrainState

from specjit import specialize

x = jnp.ones(4)


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int = 2
    scale: float = 0.5
    activation: str = "tanh"


class Trainer:
    def __init__(self):
        self.config, self.rate = Config(), 0.1
        self.losses, self.data = [0.0] * 10_000, np.zeros(1 << 20, "float32")

    def step(self, x):
        return x - self.rate * self.config.scale * x


def an_enum():
    return lambda x, how: x.sum() if how is Reduction.SUM else x.mean(), (x, Reduction.SUM), (1,)


def a_dataclass():
    def layers(x, config):
        for _ in range(config.depth):
            x = getattr(jnp, config.activation)(x) * config.scale
        return x

    return layers, (x, Config()), (1,)


def an_optax_optimizer():
    def update(params, state, tx):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    tx, params = optax.adamw(1e-3), {"w": x, "b": x}
    return update, (params, tx.init(params), tx), (2,)


def a_method():
    return Trainer.step, (Trainer(), x), (0,)


def a_linen_apply():
    class Net(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.relu(nn.Dense(self.width)(x)))

    net = Net(8)
    return net.apply, (net.init(jax.random.key(0), x), x), ()


def a_train_state():
    apply, (params, _), _ = a_linen_apply()

    def step(state, x):
        grads = jax.grad(lambda params: state.apply_fn(params, x).sum())(state.params)
        return state.apply_gradients(grads=grads)

    return step, (TrainState.create(apply_fn=apply, params=params, tx=optax.adam(0.1)), x), ()


def _module(name, source):
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(source, f"{name}.py", "exec"), vars(module))
    return module


def ten_globals():
    constants = "".join(f"C{i} = {i}.5\n" for i in range(10))
    body = " + ".join(f"C{i} * x" for i in range(10))
    return _module("settings", f"{constants}def f(x): return {body}").f, (x,), ()


def a_hundred_helpers():
    helpers = "".join(f"C{i} = 1.0{i}\ndef h{i}(x): return x * C{i}\n" for i in range(100))
    calls = "".join(f"    x = h{i}(x)\n" for i in range(100))
    return _module("project", f"{helpers}def f(x):\n{calls}    return x").f, (x,), ()


def a_large_table():
    return _with_table("numpy.ones(1 << 20, 'f')", "x * TABLE[:4]")


def _with_table(table, read):
    return _module("tables", f"import numpy\nTABLE = {table}\ndef f(x): return {read}").f, (x,), ()


def a_read_only_table():
    table = "numpy.ones(1 << 20, 'f'); TABLE.flags.writeable = False"
    return _with_table(table, "x * TABLE[len(x)]")


def keras_stateless_call():
    _, model = workloads.keras_model()
    variables = model.trainable_variables, model.non_trainable_variables
    values = ([variable.value for variable in part] for part in variables)
    return model.stateless_call, (*values, jnp.asarray(workloads.features)), ()


def a_small_keras_model():
    keras, _ = workloads.keras_model()
    layers = keras.Input((16,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(2)
    model = keras.Sequential(layers)
    values = [variable.value for variable in model.trainable_variables]
    return model.stateless_call, (values, [], jnp.asarray(workloads.features)), ()


def numpyro_update():
    return *workloads.numpyro_update(), ()


CASES = [an_enum, a_dataclass, an_optax_optimizer, a_method, a_linen_apply, ten_globals]
CASES += [a_train_state, a_large_table, a_hundred_helpers, keras_stateless_call, numpyro_update]
CASES += [a_small_keras_model, a_read_only_table]


@pytest.mark.parametrize("case", CASES)
def test_hit_with(race, case):
    plain, arguments, static = case()
    ours, theirs = specialize(plain, static=static), jax.jit(plain, static_argnums=static)
    race(lambda: ours(*arguments), **{"jax.jit": lambda: theirs(*arguments)})


TABLES = {
    "array": lambda: np.ones(1 << 20, "float32"),
    "list": lambda: [float(i) for i in range(100_000)],
    "dict": lambda: {str(i): float(i) for i in range(30_000)},
    "dict_of_lists": lambda: {str(i): [float(i)] for i in range(30_000)},
}


@pytest.mark.filterwarnings("ignore::specjit.SlowCheckWarning")
@pytest.mark.parametrize("kind", TABLES)
def test_hit_with_all_of_a_writable(race, kind):
    table, equal = TABLES[kind](), TABLES[kind]()
    plain = lambda x: x * len(list(table)[: len(x)])  # noqa: E731
    ours, theirs = specialize(plain), jax.jit(plain)
    if kind == "array":  # Python compares bytes with memcmp.
        compare = functools.partial(operator.eq, table.tobytes(), equal.tobytes())
    else:
        compare = functools.partial(operator.eq, table, equal)
    peers = {"jax.jit": lambda: theirs(x), "jax.jit and one ==": lambda: (compare(), theirs(x))[1]}
    race(lambda: ours(x), calls=20, **peers)
