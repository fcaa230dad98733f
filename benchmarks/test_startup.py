"""What a new process pays before its first result."""

import statistics
import time

import pytest

import specjit
from specjit._cache import signature_file
from specjit._cache.byte_store import DirectoryStore


@pytest.mark.parametrize("workload", ["diffrax", "transformer"])
def test_first_result(in_new_process, report, tmp_path, workload, pytestconfig):
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    in_new_process("first_result.py", workload, "jit", **jax_cache)
    by_hand = {"export": jax_cache, "serialize": {}}
    if workload == "diffrax":  # Neither can store its host callbacks, so it gives up its errors.
        by_hand = {mode: env | {"EQX_ON_ERROR": "nan"} for mode, env in by_hand.items()}
    for mode, env in by_hand.items():
        in_new_process("first_result.py", workload, mode, **env)
    rounds = []
    for repeat in range(pytestconfig.getoption("process_rounds")):
        store = {"SPECJIT_CACHE_DIR": str(tmp_path / f"store{repeat}")}
        setups = [("jit", {}), ("specjit", store), ("jit", jax_cache), ("specjit", store)]
        setups += by_hand.items()
        runs = [in_new_process("first_result.py", workload, mode, **env) for mode, env in setups]
        assert [run["loaded"] for run in runs] == [0, 0, 0, 1, 0, 0]
        assert len({run["checksum"] for run in runs[:4]}) == 1
        assert runs[4]["checksum"] == pytest.approx(runs[0]["checksum"]) == runs[5]["checksum"]
        rounds.append([run["seconds"] for run in runs])
    no_cache, cold, jax_warm, warm, export, serialize = map(
        statistics.median, zip(*rounds, strict=True)
    )
    report(
        f"warm {warm:.3f} s, {jax_warm / warm:.1f} times sooner than JAX's cache ({jax_warm:.2f} s)"
    )
    report(f"cold {cold:.2f} s, {cold / no_cache:.2f} x jax.jit with no cache ({no_cache:.2f} s)")
    report(f"warm {warm / export:.2f} x jax.export with JAX's cache ({export:.3f} s)")
    report(f"warm {warm / serialize:.2f} x serialize_executable by hand ({serialize:.3f} s)")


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
