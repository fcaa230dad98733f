"""Runs a function by the padding rules, with poison in the padding, against `jax.jit`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from specjit._compiler.shapes.interpreter import involves_lengths, run_padded
from specjit._compiler.shapes.lengths import Length, Lengths, true_size
from specjit._ground.jax_api import dimensions, jaxprs

PADDED = {"n": 12, "m": 9}
LENGTHS = [{"n": 4, "m": 9}, {"n": 7, "m": 4}, {"n": 12, "m": 5}]
ODD_VALUES = [
    [np.nan, 1, 2, -1, -3],
    [np.inf, -np.inf, 0, 1, -2, 0.5],
    [np.inf, 1, 2],
    [-np.inf],
    [np.inf],
    [-0.0],
    [0.0, -0.0, 1, -1],
]
"""What to draw floats from, so that NaN, infinities, ties and signed zeros meet the padding."""


def parse(specs, least=4):
    """A spec is `"n,3"` for floats, and `"i:n"`, `"u:n"` or `"b:n"` for ints and bools."""
    scope = export.SymbolicScope([f"{name} >= {least}" for name in PADDED])
    dtypes = {"": np.float32, "i": np.int32, "u": np.uint8, "b": np.bool_}
    parts = [spec.rpartition(":") for spec in specs.split()]
    return [
        jax.ShapeDtypeStruct(export.symbolic_shape(shape.strip("."), scope=scope), dtypes[kind])
        for kind, _, shape in parts
    ]


def draw(random, aval, true, values):
    shape = [true_size(size, true) for size in aval.shape]
    if aval.dtype == np.float32 and values:
        return np.asarray(random.choice(values, shape), np.float32)
    if aval.dtype == np.float32:
        return random.normal(size=shape).astype(np.float32)
    if aval.dtype == np.bool_:
        return random.random(shape) < 0.6
    return random.integers(-14 * (aval.dtype == np.int32), 15, shape).astype(aval.dtype)


def poisoned(random, array, aval):
    shape = [padded_size(size, PADDED) for size in aval.shape]
    poison = [np.nan, np.inf, -np.inf, 0, 1e30] if aval.dtype == np.float32 else [0, 1, 2, 99, -99]
    padded = np.asarray(random.choice(poison, shape)).astype(aval.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def trimmed(array, aval, true):
    assert array.shape == tuple(padded_size(size, PADDED) for size in aval.shape)
    return np.asarray(array)[tuple(slice(true_size(size, true)) for size in aval.shape)]


class Padded:
    def __init__(self, function, specs, least=4):
        self.function, self.avals = function, parse(specs, least)
        with dimensions.relaxed_checks.held():
            self.jaxpr = jax.make_jaxpr(function)(*self.avals)

    def primitives(self):
        """Those that meet a length."""
        equations = jaxprs.equations_in(self.jaxpr.eqns)
        return {equation.primitive.name for equation in equations if involves_lengths(equation)}

    def run(self, true, *arrays, differentiable=False):
        lengths = {name: Length(PADDED[name], jnp.int32(true[name])) for name in PADDED}
        consts = self.jaxpr.consts
        return run_padded(self.jaxpr, consts, lengths, *arrays, differentiable=differentiable)

    def compare(self, ours, theirs, out_avals, lengths, odd_values):
        """`ours` takes the true lengths and padded arrays."""
        random, ours, theirs = np.random.default_rng(0), jax.jit(ours), jax.jit(theirs)
        for true, values in itertools.product(lengths, [None, *odd_values * 2]):
            arrays = [draw(random, aval, true, values) for aval in self.avals]
            padded = [poisoned(random, *pair) for pair in zip(arrays, self.avals, strict=True)]
            results, expected = ours(true, *padded), jax.tree.leaves(theirs(*arrays))
            for at, (wanted, aval) in enumerate(zip(expected, out_avals, strict=True)):
                assert (results[at].dtype, results[at].weak_type) == (
                    wanted.dtype,
                    wanted.weak_type,
                )
                result, where = trimmed(results[at], aval, true), f"result {at}, from {values}"
                assert result.shape == wanted.shape
                np.testing.assert_allclose(result, wanted, rtol=2e-4, atol=2e-5, err_msg=where)

    def check(self, lengths=LENGTHS, odd_values=ODD_VALUES):
        self.compare(self.run, self.function, self.jaxpr.out_avals, lengths, odd_values)

    def check_derivatives(self, lengths=LENGTHS[1:2], odd_values=ODD_VALUES):
        """With `grad` and `jvp` outside the rules."""
        floats = [at for at, aval in enumerate(self.avals) if aval.dtype == np.float32]

        def derivatives(function, arrays):
            def inexact(*moving):
                given = dict(enumerate(arrays)) | dict(zip(floats, moving, strict=True))
                results = jax.tree.leaves(function(*given.values()))
                return [x for x in results if x.dtype == np.float32]

            moving = [arrays[at] for at in floats]
            results, pull = jax.vjp(inexact, *moving)
            gradients = pull([*map(direction, results)])
            if not forward:
                return gradients
            return [*gradients, *jax.jvp(inexact, moving, [*map(direction, moving)])[1]]

        def ours(true, *arrays):
            return derivatives(functools.partial(self.run, true, differentiable=True), arrays)

        forward = "custom_vjp_call" not in self.primitives()
        avals = [self.avals[at] for at in floats]
        avals += [aval for aval in self.jaxpr.out_avals if forward and aval.dtype == np.float32]
        theirs = lambda *arrays: derivatives(self.function, arrays)
        self.compare(ours, theirs, avals, lengths, odd_values)


def direction(x):
    """A tangent or cotangent that is finite whatever `x` holds, and the same padded or not."""
    ramps = (jax.lax.broadcasted_iota(x.dtype, x.shape, axis) for axis in range(x.ndim))
    return 1 + jnp.sin(sum(ramps, jnp.ones_like(x))) / 2


def padded_size(dimension, padded):
    """The size of the axis that `run_padded` takes or gives for this dimension."""
    return Lengths({name: Length(size, None) for name, size in padded.items()}).padded(dimension)
