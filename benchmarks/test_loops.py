"""Python's loops and branches, against the same programs written with `lax`."""

import statistics
import time

import jax
import numpy as np
from decoder import DECODER
from solvers import PROGRAMS
from support import Events

import specjit
from specjit._compiler.rewrite import functions, source


def _seconds(function, inputs, repeats=1):
    started = time.perf_counter()
    for arguments in inputs * repeats:
        jax.block_until_ready(function(*arguments))
    return (time.perf_counter() - started) / (repeats * len(inputs))


def _first_call(decorate, function, arguments):
    for clear in jax.clear_caches, functions._outcome.cache_clear, source._parse.cache_clear:
        clear()
    return _seconds(decorate(function), [arguments])


def _compare(name, program, report):
    inputs = program.inputs()
    firsts = [
        (
            _first_call(specjit.specialize, program.plain, inputs[0]),
            _first_call(jax.jit, program.by_hand, inputs[0]),
        )
        for _ in range(3)
    ]
    ours, theirs = specjit.specialize(program.plain), jax.jit(program.by_hand)
    ours(*inputs[0]), theirs(*inputs[0])
    with Events() as events:
        results = [(ours(*arguments), theirs(*arguments)) for arguments in inputs]
    assert events.compiles() == 0, specjit.explain(ours)
    for actual, expected in jax.device_get(results):
        expected = list(expected[0][: expected[1]]) if program is DECODER else expected
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 2e-2, 2e-3), actual, expected)
    repeats = max(1, int(0.02 / (_seconds(theirs, inputs) * len(inputs))))
    rounds = [
        (_seconds(ours, inputs, repeats), _seconds(theirs, inputs, repeats))
        for _ in range(5 if program is DECODER else 41)
    ]
    ratio, first = (statistics.median(a / b for a, b in pairs) for pairs in (rounds, firsts))
    took, took_first = (statistics.median(a for a, _ in pairs) for pairs in (rounds, firsts))
    report(
        f"{name:<20} {took * 1e6:9.0f} us, {ratio:.2f} x lax;"
        f" first call {took_first:.2f} s, {first:.2f} x lax"
    )
    return ratio


def test_against_lax_by_hand(report):
    programs = PROGRAMS | {"distilgpt2": DECODER}
    ratios = [_compare(name, program, report) for name, program in programs.items()]
    report(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
