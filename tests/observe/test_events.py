"""What listeners hear."""

import dataclasses
import logging

import jax.numpy as jnp
import numpy as np
import pytest

import specjit
from specjit import Event, specialize

x = np.ones(3, "float32")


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
    assert heard[2] == Event("compile", "double", "first call (x: f32[3])", heard[2].seconds)
    assert heard[2].seconds == specjit.stats(f).compile_seconds > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        heard[0].kind = "hit"
    assert kinds(heard) == ["miss", "store", "compile"]
    f(x[:2])
    assert heard[0].reason == "x: f32[3] -> f32[2]"
    assert kinds(heard) == ["miss", "store", "compile", "eviction"]
    f(x)
    assert kinds(heard) == ["miss", "load", "eviction"]
    with pytest.warns(specjit.FallbackWarning):
        (eager := specialize(lambda x: x[x > 0]))(x), eager(x)
    assert "NonConcreteBooleanIndexError" in heard[1].reason
    assert kinds(heard) == ["miss", "fallback"]


def test_paths_the_padding_check_and_lax_are_heard(heard, events):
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
