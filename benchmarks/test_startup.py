"""What a new process pays before its first result."""

import functools
import shutil
import statistics
import time

import pytest
from workloads import WORKLOADS

import specjit
from specjit._cache.store import signature_file
from specjit._cache.store.byte_store import DirectoryStore


def jax_cache_in(directory):
    return {
        "JAX_COMPILATION_CACHE_DIR": str(directory / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture
def first_result(in_new_process):
    # numpyro sums over a set of names, so its rounding follows the hash seed.
    return functools.partial(in_new_process, "first_result.py", PYTHONHASHSEED="0")


def test_first_result(first_result, report, tmp_path, pytestconfig):
    jax_cache, gains = jax_cache_in(tmp_path), []
    for workload in WORKLOADS:
        first_result(workload, "jit", **jax_cache)
        rounds = []
        for repeat in range(pytestconfig.getoption("process_rounds")):
            store = {"SPECJIT_CACHE_DIR": str(tmp_path / f"{workload}{repeat}")}
            setups = [("jit", {}), ("memory", {}), ("specjit", store)]
            setups += [("jit", jax_cache), ("specjit", store)]
            runs = [first_result(workload, mode, **env) for mode, env in setups]
            assert [run["skipped"] for run in runs] == [0, 0, 0, 0, 1]
            assert len({run["checksum"] for run in runs}) == 1
            rounds.append([run["seconds"] for run in runs])
        plain, memory, cold, jax_warm, warm = map(statistics.median, zip(*rounds, strict=True))
        gains.append(jax_warm / warm)
        report(
            f"{workload}: cold {memory / plain:.2f} x jax.jit ({plain:.2f} s), {cold / plain:.2f} "
            f"with persist; warm {warm:.3f} s, {gains[-1]:.1f} times sooner than JAX's cache"
        )
    report(f"geometric mean: {statistics.geometric_mean(gains):.1f} times sooner")


def test_second_level(first_result, report, tmp_path, pytestconfig):
    """Only the machine code is stored, as after an edit that leaves the program the same."""
    jax_cache, ratios = jax_cache_in(tmp_path), []
    for workload in WORKLOADS:
        first_result(workload, "jit", **jax_cache), first_result(workload, "specjit")
        rounds = []
        for _ in range(pytestconfig.getoption("process_rounds")):
            shutil.rmtree(tmp_path / "specjit/index")
            ours, theirs = (
                first_result(workload, "specjit"),
                first_result(workload, "jit", **jax_cache),
            )
            assert (ours["loaded"], ours["checksum"]) == (1, theirs["checksum"])
            rounds.append((ours["seconds"], theirs["seconds"]))
        seconds, peer = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(seconds / peer)
        report(f"{workload}: {ratios[-1]:.2f} x JAX's warm cache ({peer:.2f} s)")
    report(f"geometric mean: {statistics.geometric_mean(ratios):.2f}")


@pytest.mark.parametrize("workload", ["diffrax", "transformer"])
def test_against_storing_by_hand(first_result, report, tmp_path, workload, pytestconfig):
    by_hand = {"export": jax_cache_in(tmp_path), "serialize": {}}
    if workload == "diffrax":  # Neither can store its host callbacks, so it gives up its errors.
        by_hand = {mode: env | {"EQX_ON_ERROR": "nan"} for mode, env in by_hand.items()}
    rounds = []
    for _ in range(1 + pytestconfig.getoption("process_rounds")):
        setups = {"specjit": {}, **by_hand}.items()
        runs = [first_result(workload, mode, **env) for mode, env in setups]
        assert runs[1]["checksum"] == pytest.approx(runs[0]["checksum"]) == runs[2]["checksum"]
        rounds.append([run["seconds"] for run in runs])
    warm, export, serialize = map(statistics.median, zip(*rounds[1:], strict=True))
    report(f"{warm / export:.2f} x jax.export with JAX's cache ({export:.3f} s)")
    report(f"{warm / serialize:.2f} x serialize_executable by hand ({serialize:.3f} s)")


def test_warm_start(report, tmp_path):
    def seconds_for(count):
        path = tmp_path / f"{count}.msgpack"
        made = [
            signature_file.Record(
                f"f{i % 50}", f"{i % 50:032x}", f"{i:032x}", True, (), False, "why"
            )
            for i in range(count)
        ]
        signature_file.update(
            DirectoryStore(tmp_path), path.name, lambda _: {record.key: record for record in made}
        )
        times = []
        for _ in range(9):
            started = time.perf_counter()
            assert specjit.warm_start(path) == count
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    small, large = seconds_for(1000), seconds_for(10_000)
    report(f"{small * 1e3:.1f} ms for 1,000 records, {large / small:.1f} x that for 10,000")
