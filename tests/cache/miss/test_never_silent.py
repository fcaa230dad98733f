"""Each way to the plain call warns once, shows in `explain` and `stats`, and can be refused."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check, compiles

import specjit
from specjit import FallbackWarning, SpecjitError, specialize
from specjit._cache.dispatch import paths

x = jnp.arange(1.0, 4.0)
Colour = enum.Enum("Colour", "RED BLUE")


class Box:
    def __init__(self, value):
        self.value = value


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, link=None):
        self.link = link

    def tree_flatten(self):
        return (self.link,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def count_up(box, x):
    box.value[0] += 1
    return x * box.value[0]


def draw(box, x):
    return x * next(box.value)


def scaled(box, x):
    return (x * box.value).sum()


def python_on_one_path(x, flag):
    return x * float(x[0]) if flag > 0 else x


def tie(node):
    node.link = node


def cyclic_list(x):
    (items := [x]).append(items)
    return items


def with_a_tracer(f, n):
    return jax.grad(lambda w: f(Box(w), x))(float(n))


WAYS = {
    "ConcretizationTypeError": (lambda x: x * float(x[0]), lambda f, n: f(x)),
    "changes box.value": (count_up, lambda f, n: f(Box(np.array([n])), x)),
    "cannot be keyed": (draw, lambda f, n: f(Box(iter([n])), x)),
    "holds a tracer": (scaled, with_a_tracer),
    "cannot flatten": (lambda d: d[Colour.RED], lambda f, n: f(dict.fromkeys(Colour, x))),
    "its result holds a dict": (lambda x: dict.fromkeys(Colour, x), lambda f, n: f(x)[Colour.RED]),
    "its result contains itself": (cyclic_list, lambda f, n: f(x)[1][1][0]),
    "that it changes contains itself": (tie, lambda f, n: f(Node())),
    r"float\(x": (python_on_one_path, lambda f, n: (f(x, -1), f(x, 1))),
}


def room(depth=0):
    """How deep calls through C can still go."""
    try:
        return next(map(room, [depth + 1]))
    except RecursionError:
        return depth


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"persist": True}], ids=str)
@pytest.mark.parametrize("reason", WAYS)
def test_each_way(reason, options):
    plain, call = WAYS[reason]
    f, before = specialize(plain, **options), room()
    with pytest.warns(FallbackWarning, match=reason) as caught:
        for n in range(4):
            assert_same(call(f, n), call(plain, n))
    assert len(caught) == 1 and specjit.stats(f).fallbacks == 4
    assert str(caught[0].message).partition(": ")[2].splitlines()[0] in specjit.explain(f)
    strict = specialize(plain, fallback=False, **options)
    for n in range(2):
        with pytest.raises((SpecjitError, jax.errors.JAXTypeError)):
            call(strict, n)
    assert specjit.stats(strict).fallbacks == 0 and room() > before - 10


def test_a_signature_that_was_inlined_under_jit_warns_once_it_is_eager():
    f = specialize(lambda x: (x, {1}))
    first = lambda x: f(x)[0]
    assert_same(jax.jit(jax.vmap(first))(x), x)
    with pytest.warns(FallbackWarning, match="returns a set") as caught:
        for _ in range(3):
            assert_same(jax.vmap(first)(x), x)
    assert len(caught) == 1


def test_a_path_that_raised_at_first_warns_once_it_does_not():
    def plain(x):
        return x * (1 / float(x[1])) if x[0] > 0 else x[1:]

    f = specialize(plain)
    check(f, -x)
    with pytest.raises(ZeroDivisionError):
        f(x.at[1].set(0))
    with pytest.warns(FallbackWarning, match="float") as caught:
        check(f, x)
    assert len(caught) == 1 and specjit.stats(f).fallbacks == 4


@pytest.mark.parametrize("fallback", [True, False])
def test_a_guard_that_disagrees_with_its_trace(monkeypatch, fallback):
    f = specialize(lambda x: x if x[0] > 0 else x[1:], fallback=fallback)
    check(f, x)
    monkeypatch.setattr(paths.Variants, "_compile_path", lambda self, call: [])
    with (pytest.warns if fallback else pytest.raises)(
        FallbackWarning if fallback else SpecjitError, match="rounding"
    ):
        check(f, -x)
    assert ("rounding" in specjit.explain(f)) == fallback


@pytest.mark.falls_back
def test_under_jit_a_literal_with_a_tracer_is_a_part_of_that_program():
    f = specialize(scaled, fallback=False)
    assert jax.jit(lambda w: f(Box(w), x))(2.0) == 12
    assert "holds a tracer" in specjit.explain(f)


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_a_jaxpr_that_keeps_a_finished_tracer_compiles_once(transform):
    kept = []
    jax.jit(lambda w: kept.append(jax.make_jaxpr(lambda v: v * w)(1.0)))(np.ones(2))
    f = specialize(lambda box, x: x * len(box.value.eqns), fallback=False)
    for _ in range(3):
        assert_same(transform(lambda x: f(Box(kept[0]), x))(x), x * len(kept[0].eqns))
    assert compiles(f) == 1


def test_a_failure_that_another_wrapper_met():
    cache, body = {}, lambda v: float(v)
    python = lambda f, xs: jnp.array([f(v) for v in xs])
    for reason in "ConcretizationTypeError", "success_cache":
        wrapper = specjit.lax.LaxWrapper(jax.lax.map, python, cache)
        with pytest.warns(FallbackWarning, match=reason) as caught:
            assert_same(wrapper(body, x), wrapper(body, x))
        assert len(caught) == 1 and reason in specjit.explain(wrapper)
