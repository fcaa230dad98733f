"""Dropping a function frees what it holds at once, with no help from the cycle collector."""

import gc
import warnings
import weakref

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjit import Bucket, generated, specialize

pytestmark = pytest.mark.falls_back


class Box:
    def __init__(self, w):
        self.w = w

    def apply(self, x):
        return x * self.w.sum()


def plain(w, x):
    f = specialize(lambda x: x * w.sum())
    return f, lambda: f(x)


def method(w, x):
    f = specialize(Box(w).apply)
    return f, lambda: f(x)


def lifted(w, x):
    f = specialize(lambda box, x: box.apply(x))
    return f, lambda: (f(Box(w + 1), x), f(Box(w), x))


def guards(w, x):
    f = specialize(lambda x: x * w.sum() if x[0] > 0 else x[1:])
    return f, lambda: (f(x), f(-x))


def literals(w, x):
    f = specialize(lambda x, n: x[:n] * w.sum())
    return f, lambda: (f(x, 1), f(x, 2))


def converted(w, x):
    @specialize
    def f(x):
        while x.sum() < 100:
            x = x * w.sum()
        return x

    return f, lambda: f(x)


def mask(w, x):
    f = specialize(lambda x: x[x > 1].sum() * w)
    return f, lambda: f(x)


def eager(w, x):
    f = specialize(lambda x: w * float(x[0]) if x.ndim == 1 else w * x.sum())
    return f, lambda: (f(x), f(x[None]))


def eager_path(w, x):
    f = specialize(lambda x: w * x.sum() if x[0] > 0 else w * float(x[0]))
    return f, lambda: (f(x), f(-x))


def raising(w, x):
    f = specialize(lambda x: w * x.sum() if x.ndim == 1 else w @ x)

    def call():
        f(x)
        try:
            f(x[None])
        except TypeError:
            return

    return f, call


def persist(w, x):
    f = specialize(lambda x: x * w.sum(), persist=True)
    return f, lambda: f(x)


def dynamic(w, x):
    f = specialize(lambda x: x * w.sum(), dynamic=True)
    return f, lambda: (f(x), f(x[1:]))


def buckets(w, x):
    f = specialize(lambda x: x * w.sum(), buckets=Bucket({"x": 0}, out_axes=0))
    return f, lambda: f(x)


def grad(w, x):
    f = specialize(lambda x: (x * w.sum()).sum())
    return f, lambda: (f(x), jax.grad(f)(x))


def nested(w, x):
    inner = specialize(lambda x: x * w.sum())
    f = specialize(lambda x: inner(x) + 1)
    return f, lambda: f(x)


def made(w, x):
    f = generated(lambda x: lambda x: x * w.sum())
    return f, lambda: f(x)


def variables(w, x):
    @specialize
    def f(variable):
        variable[...] += w.sum()

    return f, lambda: f(nnx.Param(x))


USES = [plain, method, lifted, guards, literals, converted, mask, eager, eager_path, raising]
USES += [persist, dynamic, buckets, grad, nested, made, variables]


def executables():
    return len(jax.extend.backend.get_backend().live_executables())


def use_and_drop(use, scale):
    w, x = jnp.asarray(np.full(7, scale, "float32")), jnp.arange(1.0, 12.0)
    f, call = use(w, x)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            jax.block_until_ready(call())
    return [*map(weakref.ref, (f, f.__wrapped__, w, x))], executables()


@pytest.mark.parametrize("use", USES)
def test_dropping_a_function_frees_its_arrays_and_executables(use):
    use_and_drop(use, 1)  # JAX keeps the executables of eager operations.
    gc.collect()
    gc.disable()
    try:
        before = executables()
        references, in_use = use_and_drop(use, 2)
        assert [reference() for reference in references] == [None] * 4
        assert executables() == before < in_use
    finally:
        gc.enable()
