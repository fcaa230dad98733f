"""What listeners hear."""

import concurrent.futures
import dataclasses
import logging
import threading

import jax.numpy as jnp
import pytest

import specjit
from specjit import Event, specialize

x = jnp.ones(3)


@pytest.fixture
def heard():
    specjit.add_listener((events := []).append)
    yield events
    specjit.remove_listener(events.append)


def kinds(heard):
    found = [event.kind for event in heard]
    heard.clear()
    return found


def double(x):
    return x * 2


def test_each_kind_and_never_a_hit(heard):
    f = specialize(double, persist=True, maxsize=1)
    f(x), f(x), f(x), f(x)
    assert heard[1] == Event("compile", "double", "first call (x: f32[3])", heard[1].seconds)
    assert heard[1].seconds == specjit.stats(f).compile_seconds > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        heard[0].kind = "hit"
    assert kinds(heard) == ["miss", "compile", "store"]
    f(x[:2])
    assert heard[0].reason == "x: f32[3] -> f32[2]"
    assert kinds(heard) == ["miss", "compile", "store", "eviction"]
    f(x)
    assert kinds(heard) == ["miss", "load", "eviction"]
    with pytest.warns(specjit.FallbackWarning):
        (eager := specialize(lambda x: x.tolist()))(x), eager(x)
    assert "ConcretizationTypeError" in heard[1].reason
    assert kinds(heard) == ["miss", "fallback"]


def test_paths_the_padding_check_and_lax_are_heard(heard, events, unconverted):
    f = specialize(lambda x: x if x[0] > 0 else -x)
    f(x), f(-x), f(x)
    assert kinds(heard) == ["miss", "compile", "compile"]
    specialize(double, buckets=specjit.Bucket({"x": 0}, out_axes=0))(x)
    assert "padding" in heard[-1].reason and events.compiles("double") == 2
    assert kinds(heard) == ["miss", "compile", "compile"]
    specjit.lax.map(jnp.cbrt, x), specjit.lax.map(jnp.cbrt, x)
    assert [event.function for event in heard] == ["lax.map"] * 2
    assert kinds(heard) == ["miss", "compile"]


def test_a_listener_may_raise_or_call_the_function(heard, caplog):
    f, results = specialize(double), []

    def meddle(event):
        if event.kind == "compile":
            results.append(f(x[:1]) if len(heard) < 3 else None)
        raise RuntimeError("broken listener")

    specjit.add_listener(meddle)
    try:
        with caplog.at_level(logging.ERROR, "specjit"):
            assert f(x).tolist() == [2, 2, 2]
    finally:
        specjit.remove_listener(meddle)
    assert "broken listener" in caplog.text and results[-1] == 2
    with pytest.raises(specjit.SpecjitError, match="not a listener"):
        specjit.remove_listener(meddle)
    with pytest.raises(specjit.SpecjitError, match="takes an Event"):
        specjit.add_listener("log")


def test_a_listener_is_no_part_of_an_outer_trace():
    class Trainer:
        def __init__(self):
            self.scale, self.heard = 2.0, []

        def hear(self, event):
            self.heard.append((event.function, event.kind))

        @specialize(persist=True, fallback=False)
        def step(self, x):
            return inner(x) * self.scale if x[0] > 0 else x

    trainer, inner = Trainer(), specialize(double)
    specjit.add_listener(trainer.hear)
    try:
        trainer.step(x)
    finally:
        specjit.remove_listener(trainer.hear)
    assert {("double", "compile"), ("Trainer.step", "store")} <= set(trainer.heard)


def test_a_path_that_raises_is_a_fallback(heard):
    f = specialize(lambda x: x if x[0] > 0 else 1 / 0)
    f(x), heard.clear()
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            f(-x)
    assert kinds(heard) == ["fallback"]


def test_listeners_in_two_threads_may_call_each_others_function():
    together = threading.Barrier(2, timeout=60)
    first, second = specialize(lambda x: x + 1), specialize(double)

    def cross(event):
        if event.kind == "compile":
            together.wait()
            (first if event.function == "double" else second)(x)

    specjit.add_listener(cross)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert [y[0] for y in pool.map(lambda f: f(x), (first, second), timeout=60)] == [2, 2]
    finally:
        specjit.remove_listener(cross)


def test_explain_shows_the_one_of_many_arguments_that_differs():
    f = specjit.specialize(lambda many, batch, last: batch)
    for rows in 32, 4:
        f([jnp.ones(1)] * 12, jnp.ones(rows), jnp.ones(1))
    signatures = specjit.explain(f).partition("Recent misses")[0]
    assert "batch: f32[32]" in signatures and "batch: f32[4]" in signatures
