"""`specjit run` on programs that know nothing of it, as whole processes.

They need the extra "programs". Each marks one line with "EDIT ->", which changes its output.
"""

import os
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import pytest
from test_startup import jax_cache_in

import specjit

SCRIPTS = Path(__file__).parent / "scripts"
RUN = "-m", "specjit", "run"
COLLECTOR_ALONE = """
import atexit, runpy, sys
from specjit._cache.run import collector
collector.spare_imports(), atexit.register(collector.spare_exit)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def run(*arguments, **variables):
    environment = {**os.environ, **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    return time.perf_counter() - started, done.stdout


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPTS.glob("*.py")))
def test_script(name, report, tmp_path, pytestconfig):
    source = (SCRIPTS / f"{name}.py").read_text()
    (script := tmp_path / "script.py").write_text(source)
    # numpyro sums over a set of names, so its rounding follows the hash seed.
    seed = {"PYTHONHASHSEED": "0"} if "numpyro" in name else {}
    rounds = []
    for repeat in range(pytestconfig.getoption("process_rounds")):
        jax_cache = jax_cache_in(tmp_path / str(repeat)) | seed
        ours = partial(run, *RUN, script, SPECJIT_CACHE_DIR=str(tmp_path / f"s{repeat}"), **seed)
        theirs = partial(run, script, **jax_cache)
        runs = [ours(), theirs(), ours(), theirs(), run("-c", COLLECTOR_ALONE, script, **jax_cache)]
        assert len({output for _, output in runs}) == 1
        cold, jax_cold, warm, jax_warm, collector = (seconds for seconds, _ in runs)
        rounds.append([cold, cold / jax_cold, warm, warm / jax_warm, collector / jax_warm])
    script.write_text(re.sub(r"\S.*  # EDIT -> ", "", source))
    assert ours()[1] == theirs()[1] != runs[0][1]
    text = (
        "cold {:.1f} s, {:.2f} x JAX's cache; warm {:.1f} s, {:.2f} x; the collector alone {:.2f} x"
    )
    report(text.format(*map(statistics.median, zip(*rounds, strict=True))))


def test_a_librarys_test_suite(report, tmp_path, pytestconfig):
    suite = "-m", "pytest", "-q", "-n", "2", "-c", os.devnull, "-p", "no:cacheprovider"
    suite += "--pyargs", "optax.schedules"
    rounds = []
    for repeat in range(pytestconfig.getoption("process_rounds")):
        ours = partial(run, *suite, "--specjit", SPECJIT_CACHE_DIR=str(tmp_path / f"s{repeat}"))
        theirs = partial(run, *suite, **jax_cache_in(tmp_path / str(repeat)))
        runs = [ours(), theirs(), ours(), theirs()]
        (passed,) = {re.search(r"\d+ passed", output)[0] for _, output in runs}
        cold, jax_cold, warm, jax_warm = (seconds for seconds, _ in runs)
        rounds.append([cold, cold / jax_cold, warm, warm / jax_warm])
    text = "{}; cold {:.1f} s, {:.2f} x JAX's cache; warm {:.1f} s, {:.2f} x"
    report(text.format(passed, *map(statistics.median, zip(*rounds, strict=True))))


@pytest.mark.parametrize("effect", [False, True])
def test_a_hot_loop(race, tmp_path, effect):
    """With an effect, JAX sends every call through Python, and so through our hook."""

    def plain(tree):
        if effect:
            jax.debug.callback(int, tree[0][0])
        return [leaf + 1 for leaf in tree]

    def calls(jitted, is_enabled):
        specjit.enable() if is_enabled else specjit.disable()
        for _ in range(200):
            result = jitted(tree)
        return result

    tree, peer = [jax.numpy.ones(4)] * 10, jax.jit(lambda tree: plain(tree))
    specjit.set_cache_dir(tmp_path)
    calls(jax.jit(plain), True)
    jax.clear_caches()
    race(partial(calls, jax.jit(plain), True), calls=1, jit=partial(calls, peer, False))
    assert specjit.explain().count("loaded from the store")
    specjit.disable(), specjit.set_cache_dir(None)
