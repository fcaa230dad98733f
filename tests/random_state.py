"""A module of state, for random functions to read and for a test to change between calls."""

from typing import NamedTuple

MODULE = """
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np

SCALE, ACTIVATION, SIZES, NAMES = 2.0, jnp.tanh, [1, 2], {{"a"}}
CONFIG = {{"rate": 0.5, "mode": "sum", "nested": {{"shift": 1}}}}
TABLE, WEIGHTS = np.arange(3, dtype=np.float32), jnp.ones(3)
options = types.SimpleNamespace(flip=False)


def helper(x, by=1):
    return x + by


jitted = jax.jit(lambda x: x * 3)


@dataclasses.dataclass
class Layer:
    gain: float

    def __call__(self, x):
        return x * self.gain


class Model:
    shared = 1.0

    def __init__(self):
        self.bias, self._hidden, self.layers = 1.0, 2, [Layer(2.0), Layer(0.5)]
        self.mask, self.params = np.ones(3, np.float32), {{"w": jnp.arange(3.0)}}

    @property
    def hidden(self):
        return self._hidden

    def forward(self, x):
        return x - 1


def make():
    offset, steps = 1.0, [1]

    def rebind(new_offset=None, new_steps=None):
        nonlocal offset, steps
        offset, steps = new_offset or offset, new_steps or steps

    def program(model, x):
        {body}
        return x, isinstance(x, jax.core.Tracer)

    return program, rebind, lambda: steps


model, (program, rebind, steps) = Model(), make()
"""


class Piece(NamedTuple):
    """One piece of that state. `x` has 3 columns, and `k` is a small int above 1."""

    statement: str
    changes: list[str]
    """In place, and by rebinding."""


PIECES = {
    "a global": Piece("x = x * SCALE", ["SCALE = k / 4", "SCALE = k"]),
    "a library's function": Piece("x = ACTIVATION(x)", ["ACTIVATION = [jnp.sin, jnp.abs][k % 2]"]),
    "a list": Piece("x = x + sum(SIZES)", ["SIZES.append(k)", "SIZES[0] = k", "SIZES = [k]"]),
    "a set": Piece("x = x + ('b' in NAMES)", ["NAMES ^= {'b'}", "NAMES = {'ab'[k % 2]}"]),
    "an item": Piece("x = x * CONFIG['rate']", ["CONFIG['rate'] = k / 2"]),
    "a string": Piece(
        "x = x - getattr(x, CONFIG['mode'])(0) / len(x)",
        ["CONFIG['mode'] = ['max', 'min'][k % 2]"],
    ),
    "a nested item": Piece(
        "x = x + CONFIG['nested'].get('shift', 0)",
        ["CONFIG['nested']['shift'] = k", "CONFIG['nested'].clear()", "CONFIG['nested'] = {}"],
    ),
    "a NumPy array": Piece("x = x + TABLE", ["TABLE[1] = k", "TABLE *= -1", "TABLE = TABLE + k"]),
    "a JAX array": Piece("x = x * WEIGHTS", ["WEIGHTS = WEIGHTS.at[0].set(k)"]),
    "a namespace": Piece(
        "x = x[::-1] if options.flip else x",
        ["options.flip = not options.flip", "options = types.SimpleNamespace(flip=k % 2)"],
    ),
    "a helper": Piece(
        "x = helper(x)", ["helper.__defaults__ = (k,)", "helper = lambda x, by=k: x - by"]
    ),
    "a jitted helper": Piece("x = jitted(x)", ["jitted = jax.jit(lambda x, k=k: x / k)"]),
    "an attribute": Piece("x = x + model.bias", ["model.bias = k / 2", "vars(model)['bias'] = k"]),
    "a class attribute": Piece("x = x * model.shared", ["Model.shared = k", "model.shared = -k"]),
    "a missing attribute": Piece(
        "x = x + getattr(model, 'extra', 0)", ["model.extra = k", "vars(model).pop('extra', None)"]
    ),
    "a property": Piece("x = x / model.hidden", ["model._hidden = k"]),
    "a method": Piece(
        "x = model.forward(x)",
        ["Model.forward = lambda self, x, k=k: x + k", "model.forward = jnp.negative"],
    ),
    "nested objects": Piece(
        "for layer in model.layers: x = layer(x)",
        ["model.layers[0].gain = k", "model.layers.append(Layer(-1))", "model.layers = [Layer(k)]"],
    ),
    "a NumPy attribute": Piece(
        "x = x * model.mask", ["model.mask[k % 3] = -k", "model.mask = model.mask / k"]
    ),
    "parameters": Piece(
        "x = x + model.params['w']", ["model.params['w'] += k", "model.params = {'w': jnp.ones(3)}"]
    ),
    "a closure": Piece("x = x - offset", ["rebind(new_offset=k)"]),
    "a list in a closure": Piece(
        "x = x + steps[-1] * len(steps)", ["steps().append(k)", "rebind(new_steps=[k])"]
    ),
}

# What a statement may be nested in. Each compiles to one program, whatever the data.
CONTEXTS = [
    "{statement}",
    "{statement}",
    "if x[0, 0] > 0:\n    {statement}",
    "for _ in range(2):\n    {statement}",
    "def inner(x):\n    {statement}\n    return x\nx = jax.checkpoint(inner)(x)",
    "def trip(i, x):\n    {statement}\n    return x\nx = jax.lax.fori_loop(0, 2, trip, x)",
    "{statement}\nx = x - x[x > 0].sum() / x.size",
]
