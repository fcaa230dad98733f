"""Loops as they are written for NumPy, against NumPy, Numba and `lax` by hand."""

import statistics
import time
import warnings

import jax
import numpy as np
import pytest
from kernels import KERNELS

import specjit

numba = pytest.importorskip("numba")


def _seconds(function, arguments):
    """NumPy's versions write to their arguments."""
    arguments = [each.copy() if type(each) is np.ndarray else each for each in arguments]
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - started, result


def compare(name, report, rounds=3):
    kernel = KERNELS[name]
    on_host, firsts = kernel.inputs(), []
    arrays = jax.block_until_ready(jax.device_put(on_host))
    for _ in range(rounds):
        jax.clear_caches()
        firsts.append(_seconds(ours := specjit.specialize(kernel.ported), arrays)[0])
    assert specjit.stats(ours).compiles == 1 and not specjit.stats(ours).fallbacks
    peers = {"lax": (jax.jit(kernel.by_hand), arrays), "NumPy": (kernel.numpy, on_host)}
    peers |= {"Numba": (numba.njit(kernel.numpy), on_host)}
    for peer in peers.values():
        np.testing.assert_allclose(ours(*arrays), _seconds(*peer)[1], 1e-3, 1e-3)
    times = [
        [_seconds(*it)[0] for it in [(ours, arrays), *peers.values()]] for _ in range(3 * rounds)
    ]
    own, *others = zip(*times, strict=True)
    ratios = [statistics.median(np.divide(own, theirs)) for theirs in others]
    texts = [f"{ratio:.2f} x {peer}" for peer, ratio in zip(peers, ratios, strict=True)]
    report(
        f"{name:<21} {statistics.median(own) * 1e3:6.1f} ms, {', '.join(texts)} "
        f"(NumPy {statistics.median(others[1]) * 1e3:.0f} ms); "
        f"first call {statistics.median(firsts):.1f} s"
    )
    return ratios


def test_kernels(report, plot):
    with warnings.catch_warnings(action="ignore", category=numba.NumbaPerformanceWarning):
        ratios = [compare(name, report) for name in KERNELS]
    plot("kernels", KERNELS, ratios, ["lax by hand", "NumPy", "Numba"])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    report("geometric means: {:.2f} x lax, {:.2f} x NumPy, {:.2f} x Numba".format(*means))
