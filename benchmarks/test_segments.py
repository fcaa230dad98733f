"""Programs with host code in them, against the same split by hand, and against the plain call."""

import statistics
import time
import warnings

import jax
import numpy as np
from with_host_code import PROGRAMS

import specjit


def _seconds(function, arguments, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(function(*arguments))
    return (time.perf_counter() - started) / repeats


def _first_call(make, part, decorate):
    jax.clear_caches()
    function, arguments = make(part)
    return _seconds(function := decorate(function), arguments), function


def _same(value):
    return value


def _assert_close(actual, expected):
    if not isinstance(actual, str):
        np.testing.assert_allclose(actual, expected, 2e-2, 2e-2)


def compare(name, report, rounds=3):
    make, firsts = PROGRAMS[name], []
    for _ in range(rounds):
        seconds, ours = _first_call(make, _same, specjit.specialize)
        firsts.append((seconds, _first_call(make, jax.jit, _same)[0]))
    (plain, arguments), (split, _) = make(_same), make(jax.jit)
    for function in ours, ours, plain:
        jax.tree.map(_assert_close, function(*arguments), split(*arguments))
    compiles = specjit.stats(ours).compiles
    repeats = max(1, int(0.02 / _seconds(split, arguments, 3)))
    warm = [[_seconds(f, arguments, repeats) for f in (ours, split)] for _ in range(7 * rounds)]
    slow = [
        [_seconds(f, arguments, repeats // 5 + 1) for f in (ours, plain)] for _ in range(rounds)
    ]
    assert specjit.stats(ours).compiles == compiles > 0, specjit.explain(ours)
    to_split, to_plain = (statistics.median(a / b for a, b in each) for each in (warm, slow))
    first, theirs = map(statistics.median, zip(*firsts, strict=True))
    report(
        f"{name:<24} {statistics.median(a for a, _ in warm) * 1e6:7.0f} us, {to_split:.2f} x split,"
        f" {to_plain:.2f} x plain; first call {first:.2f} s, the split's {theirs:.2f} s"
    )
    return to_split, to_plain


def test_against_a_split_by_hand(report, plot):
    with warnings.catch_warnings(action="ignore", category=specjit.FallbackWarning):
        ratios = [compare(name, report) for name in PROGRAMS]
    plot("segments", PROGRAMS, ratios, ["split by hand", "plain call"])
    ratios = [to_split for to_split, _ in ratios]
    report(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
