"""Latency under live traffic, and what a miss costs as the store grows."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import attention
import numpy as np
import pytest

import specjit
from specjit._cache.store import records, signature_file
from specjit._cache.store.byte_store import DirectoryStore


@pytest.fixture(autouse=True)
def default_directory_afterwards():
    yield
    specjit.set_cache_dir(None)


def test_four_threads(report):
    (weights, _), rng = attention.make_inputs(), np.random.default_rng(0)
    requests = [rng.normal(0, 0.2, (n, 64)).astype("float32") for n in rng.integers(33, 257, 400)]

    def latencies(function):
        def answer(x):
            started = time.perf_counter()
            function(weights, x).block_until_ready()
            return time.perf_counter() - started

        with ThreadPoolExecutor(4) as pool:
            return np.percentile(list(pool.map(answer, requests)), [50, 99, 100]) * 1e3

    rounds = []
    for _ in range(15):  # Each has new functions, so first requests count.
        ours, by_hand = attention.bucketed(), attention.padded_by_hand()
        ours.precompile(weights, max(requests, key=len))
        for size in 64, 128, 256:
            by_hand(weights, np.ones((size, 64), "float32"))
        with specjit.no_compiles():
            rounds.append([latencies(ours), latencies(by_hand)])
        ours.cache_clear()
    for name, own, peer in zip(["p50", "p99", "worst"], *np.median(rounds, 0), strict=True):
        report(f"{name}: {own:.1f} ms, {own / peer:.2f} x padding by hand")


def filled(directory, count):
    """Hard links to one real entry's files stand in for the entries of other functions."""
    specjit.set_cache_dir(directory)
    specjit.specialize(lambda x: x * 3, persist=True)(1.0)
    (code,), (payload,) = directory.glob("*.sjx"), directory.glob("payloads/*")
    segment = next(directory.glob("index/*/*"))
    for name in (f"{n:032x}" for n in range(count)):
        os.link(code, code.with_stem(name)), os.link(payload, payload.with_stem(name))
        (directory / "index" / name).mkdir()
        os.link(segment, directory / "index" / name / segment.name)
    made = (signature_file.Record("g", "", f"{n}", True, (), False, "") for n in range(count))
    by_key = {record.key: record for record in made}
    signature_file.update(DirectoryStore(directory), signature_file.NAME, lambda _: by_key)
    return directory


def test_a_store_that_grows(report, tmp_path):
    stores = [filled(tmp_path / str(count), count) for count in (100, 10_000)]
    lengths, rounds = itertools.count(1), []

    def plain(x):
        return x + 1

    def milliseconds(action, items):
        started = time.perf_counter()
        for item in items:
            action(item)
        return (time.perf_counter() - started) / len(items) * 1e3

    for directory in stores * 5:
        specjit.set_cache_dir(directory)
        inputs = [np.ones(next(lengths), "float32") for _ in range(7)]
        miss, load = (
            milliseconds(specjit.specialize(plain, persist=True), inputs) for _ in range(2)
        )
        written = records.FunctionRecords("plain", plain)
        record = milliseconds(lambda x, to=written: to.write(f"{len(x)}", eager=True), inputs)
        rounds.append([miss, load, record])
        records._learned.clear()
    small, large = np.median(rounds[::2], 0), np.median(rounds[1::2], 0)
    for name, few, many in zip(["a miss", "a load", "a record"], small, large, strict=True):
        report(f"{name}: {few:.2f} ms with 100 entries, {many:.2f} ms with 10,000")
