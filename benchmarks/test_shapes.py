"""Changing shapes: memory with a bounded cache, and time with buckets."""

import itertools
import statistics

import jax
import pytest
from programs import attention


def test_memory_over_600_shapes(in_new_process, report):
    ours, theirs = (in_new_process("many_shapes.py", mode) for mode in ("specjit", "jit"))
    report(f"grew {ours:.0f} MB, {ours / theirs:.2f} x jax.jit's {theirs:.0f} MB")


@pytest.mark.parametrize("kind", ["numpy", "jax"])
def test_memory_with_a_large_constant(in_new_process, report, kind):
    ours, theirs = (in_new_process("large_constant.py", mode, kind) for mode in ("specjit", "jit"))
    report(f"grew {ours:.0f} MB, against jax.jit's {theirs:.0f} MB")


def test_60_lengths_compiles_included(in_new_process, report, pytestconfig):
    modes, rounds = ("specjit", "hand", "jit"), range(pytestconfig.getoption("process_rounds"))
    runs = [[in_new_process("attention.py", mode) for mode in modes] for _ in rounds]
    for mode, own in zip(modes, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(run["seconds"] for run in own)
        ratio = statistics.median(
            ours["seconds"] / run["seconds"] for (ours, *_), run in zip(runs, own, strict=True)
        )
        report(f"{mode}: {seconds:.2f} s, {own[0]['compiles']} compiles; specjit is {ratio:.2f} x")


def test_60_lengths_once_warm(race):
    weights, inputs = attention.make_inputs()

    def calling(function):
        upcoming = itertools.cycle(inputs)
        return lambda: function(weights, next(upcoming)).block_until_ready()

    peers = {"jax.jit": jax.jit(attention.attend), "padding by hand": attention.padded_by_hand()}
    peers = {name: calling(peer) for name, peer in peers.items()}
    race(calling(attention.bucketed()), calls=60, rounds=15, **peers)
