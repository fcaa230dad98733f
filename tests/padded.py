"""Runs a function by the padding rules, with poison in the padding, against `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from specjit._jax import jaxprs, shape_checks
from specjit._padding.interpreter import Length, involves_lengths, run_padded
from specjit._padding.lengths import padded_size, true_size

PADDED = {"n": 12, "m": 9}
LENGTHS = [{"n": 4, "m": 9}, {"n": 7, "m": 4}, {"n": 12, "m": 5}]


def parse(specs, least=4):
    """A spec is `"n,3"` for floats, and `"i:n"`, `"u:n"` or `"b:n"` for ints and bools."""
    scope = export.SymbolicScope([f"{name} >= {least}" for name in PADDED])
    dtypes = {"": np.float32, "i": np.int32, "u": np.uint8, "b": np.bool_}
    parts = [spec.rpartition(":") for spec in specs.split()]
    return [
        jax.ShapeDtypeStruct(export.symbolic_shape(shape.strip("."), scope=scope), dtypes[kind])
        for kind, _, shape in parts
    ]


def draw(random, aval, true):
    shape = [true_size(size, true) for size in aval.shape]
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
        with shape_checks.relaxed:
            self.jaxpr = jax.make_jaxpr(function)(*self.avals)

    def primitives(self):
        """Those that meet a length."""
        equations = jaxprs.equations_in(self.jaxpr.eqns)
        return {equation.primitive.name for equation in equations if involves_lengths(equation)}

    def run(self, true, *arrays, differentiable=False):
        lengths = {name: Length(PADDED[name], jnp.int32(true[name])) for name in PADDED}
        consts = self.jaxpr.consts
        return run_padded(self.jaxpr, consts, lengths, *arrays, differentiable=differentiable)

    def compare(self, ours, theirs, out_avals, lengths):
        """`ours` takes the true lengths and padded arrays."""
        random, ours, theirs = np.random.default_rng(0), jax.jit(ours), jax.jit(theirs)
        for true in lengths:
            arrays = [draw(random, aval, true) for aval in self.avals]
            padded = [poisoned(random, *pair) for pair in zip(arrays, self.avals, strict=True)]
            results, expected = ours(true, *padded), jax.tree.leaves(theirs(*arrays))
            for result, wanted, aval in zip(results, expected, out_avals, strict=True):
                assert (result.dtype, result.weak_type) == (wanted.dtype, wanted.weak_type)
                result = trimmed(result, aval, true)
                assert result.shape == wanted.shape
                np.testing.assert_allclose(result, wanted, rtol=2e-4, atol=2e-5)

    def check(self, lengths=LENGTHS):
        self.compare(self.run, self.function, self.jaxpr.out_avals, lengths)

    def check_gradient(self, lengths=LENGTHS[1:2]):
        """With `grad` outside the rules."""
        floats = [at for at, aval in enumerate(self.avals) if aval.dtype == np.float32]

        def loss(results):  # The padding of a result is 0, and so adds nothing.
            inexact = (x for x in jax.tree.leaves(results) if x.dtype == np.float32)
            return sum((jnp.sin(jnp.nan_to_num(x)).sum() for x in inexact), 0.0)

        def ours(true, *arrays):
            run = lambda *arrays: loss(self.run(true, *arrays, differentiable=True))
            return jax.grad(run, floats)(*arrays)

        theirs = jax.grad(lambda *arrays: loss(self.function(*arrays)), floats)
        self.compare(ours, theirs, [self.avals[at] for at in floats], lengths)
