"""`specjit run` on programs that know nothing of it, from their last import to the result."""

import os
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
from test_startup import jax_cache_in

import specjit

SCRIPTS = Path(__file__).parent / "scripts"


def run(script, *command, **variables):
    environment = {**os.environ, "PYTHONHASHSEED": "0", **variables}
    done = subprocess.run(
        [sys.executable, *command, SCRIPTS / script],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return float(re.search(r"seconds: (.*)", done.stderr)[1]), done.stdout


@pytest.mark.parametrize("script", sorted(path.name for path in SCRIPTS.glob("*_*.py")))
def test_script(script, report, tmp_path, pytestconfig):
    rounds = []
    for repeat in range(pytestconfig.getoption("process_rounds")):
        store, jax_cache = str(tmp_path / f"specjit{repeat}"), jax_cache_in(tmp_path / str(repeat))
        runs = []
        for _ in "cold", "warm":
            runs += (
                run(script, "-m", "specjit", "run", SPECJIT_CACHE_DIR=store),
                run(script, **jax_cache),
            )
        assert len({output for _, output in runs}) == 1
        rounds.append([seconds for seconds, _ in runs])
    cold, jax_cold, warm, jax_warm = map(statistics.median, zip(*rounds, strict=True))
    report(
        f"cold {cold:.2f} s, {cold / jax_cold:.2f} x JAX's cache; "
        f"warm {warm:.2f} s, {warm / jax_warm:.2f} x ({jax_warm / warm:.1f} times sooner)"
    )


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
