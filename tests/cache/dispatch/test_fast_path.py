"""A hit is found and run by C++."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.example_libraries import optimizers

from specjit import Bucket, specialize

x = jnp.ones(3)


def python_calls(function, *arguments, warm_ups=4):
    """The Python functions of specjit's that one call runs, once it is warm."""
    for _ in range(warm_ups):
        function(*arguments)
    names = []

    def note(frame, event, _):
        if event == "call" and "/specjit/" in frame.f_code.co_filename:
            names.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return names


def test_a_plain_hit_only_binds_and_checks_facts():
    f = specialize(lambda tree, dims: tree["a"].sum(dims), static="dims")
    assert python_calls(f, {"a": x, "b": [x] * 50}, (0,)) == ["function", "check"]


def test_a_hit_runs_no_python_for_the_facts_about_a_library():
    net = nn.Dense(2)
    calls = python_calls(specialize(net.apply), net.init(jax.random.key(0), x), x)
    assert calls == ["function", "check"]


@pytest.mark.parametrize(
    ("plain", "options", "arguments"),
    [
        (lambda x, rate, mode: x * rate, {}, (x, 0.1, "train")),
        (lambda x, n: x[:n], {}, (x, 2)),
        (lambda state: 0, {}, (optimizers.sgd(0.1).init_fn(x),)),  # A registered named tuple.
        (lambda x: x if x[0] > 0 else -x, {}, (x,)),
        (lambda x, rate: x if rate > 0 else -x, {}, (x, 0.1)),
        (lambda key: jax.random.normal(key), {"persist": True}, (jax.random.key(0),)),
        (lambda x: x * 2, {"buckets": Bucket({"x": 0}, out_axes=0)}, (x,)),
    ],
)
def test_no_signature_is_built_in_python(plain, options, arguments):
    assert "Call.of" not in python_calls(specialize(plain, **options), *arguments)


def test_one_is_for_a_program_with_effects():
    f = specialize(lambda x: jax.debug.callback(lambda: None) or x)
    assert "Call.of" in python_calls(f, x)


@pytest.mark.parametrize("buckets", [None, Bucket({"x": 0}, out_axes=0)])
def test_a_new_signature_leaves_the_table_as_it_is(buckets):
    f = specialize(lambda x: x * 2, buckets=buckets)
    python_calls(f, x)
    for size in 5, 9, 17:
        assert "Call.of" not in python_calls(f, jnp.ones(size))
        assert "Call.of" not in python_calls(f, x, warm_ups=0)
