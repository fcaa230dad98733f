"""`dynamic=True` on an unmodified Flax encoder, against `jax.jit` and against padding by hand."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import encoder

import specjit


def test_encoder_compiles_included(in_new_process, report, pytestconfig):
    rounds = range(pytestconfig.getoption("process_rounds"))
    runs = [[in_new_process("encoder.py", way) for way in encoder.WAYS] for _ in rounds]
    for way, own in zip(encoder.WAYS, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(run["seconds"] for run in own)
        ratio = statistics.median(
            run["seconds"] / ours["seconds"] for (ours, *_), run in zip(runs, own, strict=True)
        )
        report(f"{way}: {seconds:.2f} s, {own[0]['compiles']} compiles, {ratio:.2f} x specjit")


def _cycling(function, *arguments, inputs):
    upcoming = itertools.cycle(inputs)
    return lambda: jax.block_until_ready(function(*arguments, next(upcoming)))


def test_encoder_once_warm(race):
    weights, inputs = encoder.make_inputs()
    functions = {way: make() for way, make in encoder.WAYS.items()}
    for tokens in inputs:
        *others, expected = (function(weights, tokens) for function in functions.values())
        for result in others:
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), result, expected)
    calls = {way: _cycling(each, weights, inputs=inputs) for way, each in functions.items()}
    race(calls.pop("specjit"), calls=60, rounds=15, **calls)


def test_cost_of_padding_a_small_call(race):
    def centre(x):
        return x - x.mean(0)

    inputs = [jnp.ones((n, 8)) for n in range(33, 43)]
    ours = _cycling(specjit.specialize(centre, dynamic={"x": 0}), inputs=inputs)
    race(ours, **{"jax.jit": _cycling(jax.jit(centre), inputs=inputs)})


def test_embeddings_match_those_from_buckets(report, monkeypatch, tmp_path):
    """It needs the `embed` extra, and downloads the model."""
    search = pytest.importorskip("programs.search")
    monkeypatch.setenv("SPECJIT_CACHE_DIR", str(tmp_path))
    embed, texts = search.embed, [*search.real_text()[::5], "naïve 東京", "word " * 400]
    model = embed.load_model()
    error = np.abs(embed.embed(*model, texts, embed.encode_dynamic) - embed.embed(*model, texts))
    report(f"largest difference {error.max():.1e} over {len(texts)} lines")
    assert error.max() < 1e-5 and "per shape" not in specjit.explain(embed.encode_dynamic)
