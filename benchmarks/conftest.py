"""Times specjit and its peers in alternating rounds, and prints the ratios at the end."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

PROGRAMS = Path(__file__).parent / "programs"
_lines = []


def pytest_addoption(parser):
    parser.addoption("--process-rounds", type=int, default=3, help="rounds of start-up timings")
    parser.addoption("--plots", type=Path, help="a directory to draw the plots in")


@pytest.fixture(autouse=True)
def no_programs_from_other_benchmarks():
    jax.clear_caches()


@pytest.fixture
def report(request):
    return lambda text: _lines.append(f"{request.node.name.removeprefix('test_'):<38} {text}")


@pytest.fixture
def plot(pytestconfig):
    """`plot(name, programs, ratios, peers)` draws a row of ratios for each program."""

    def draw(name, programs, ratios, peers):
        from matplotlib.figure import Figure

        axes = (figure := Figure((7, 4), layout="constrained")).subplots()
        labels = [each.replace("_", " ") for each in programs]
        for peer, column, marker in zip(peers, zip(*ratios, strict=True), "os^", strict=False):
            axes.scatter(column, labels, label=peer, marker=marker, zorder=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="specjit's time as a ratio to each peer's (left is quicker)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.invert_yaxis(), axes.grid(alpha=0.3)
        figure.legend(loc="outside upper right", ncols=len(peers))
        figure.savefig(pytestconfig.getoption("plots") / f"{name}.png", dpi=100)

    return draw if pytestconfig.getoption("plots") else lambda *_: None


def _batch(function, calls):
    def run():
        for _ in range(calls):
            result = function()
        jax.block_until_ready(result)

    return run


@pytest.fixture
def race(benchmark, report):
    """`race(ours, name=peer, ...)` reports the median of ours / peer over the rounds."""

    def run(ours, calls=200, rounds=60, **peers):
        batches = {name: _batch(peer, calls) for name, peer in peers.items()}
        seconds = {name: [] for name in peers}
        for warm_up in (_batch(ours, calls), *batches.values()) * 3:
            warm_up()

        def time_peers():
            for name, batch in batches.items():
                started = time.perf_counter()
                batch()
                seconds[name].append(time.perf_counter() - started)

        benchmark.pedantic(_batch(ours, calls), setup=time_peers, rounds=rounds)
        own = benchmark.stats.stats.data
        texts = [f"{statistics.median(own) / calls * 1e6:9.1f} us"]
        for name, theirs in seconds.items():
            ratio = statistics.median(a / b for a, b in zip(own, theirs, strict=True))
            benchmark.extra_info[name] = ratio
            slower = f"{ratio:.2f} x {name}"
            texts.append(slower if ratio > 0.2 else f"{1 / ratio:.0f} times faster than {name}")
        report(", ".join(texts))

    return run


@pytest.fixture
def in_new_process(tmp_path):
    """Runs a script from `programs/`, and returns the JSON on its last line."""

    def run(script, *arguments, **variables):
        command = [sys.executable, PROGRAMS / script, *map(str, arguments)]
        environment = {**os.environ, "SPECJIT_CACHE_DIR": str(tmp_path / "specjit"), **variables}
        output = subprocess.check_output(command, env=environment, text=True)
        return json.loads(output.splitlines()[-1])

    return run


def pytest_terminal_summary(terminalreporter):
    python = ".".join(map(str, sys.version_info[:2]))
    terminalreporter.section(
        f"ratios: Python {python}, jax {jax.__version__}, {jax.default_backend()}"
    )
    for line in _lines:
        terminalreporter.line(line)
