"""Helpers that the tests share."""

import compileall
import functools
import gc
import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.extend
import numpy as np

import specjit

ROOT = Path(__file__).parents[1]


class Events:
    """Counts the traces and compiles of functions by name, as JAX itself reports them."""

    def __init__(self):
        self._seen = []

    def _listen(self, event, seconds, fun_name="", **_):
        self._seen.append((event.rpartition("/")[2], fun_name))

    def __enter__(self):
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *exception):
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def compiles(self, name=None):
        names = [fun for event, fun in self._seen if event == "backend_compile_duration"]
        return len(names) if name is None else names.count(f"jit({name})")

    def lowerings(self):
        return sum(event == "jaxpr_to_mlir_module_duration" for event, _ in self._seen)

    def traces(self, name):
        return self._seen.count(("jaxpr_trace_duration", name))


def compiles(function):
    """For a bound on compiles, which a function that ran eagerly would meet too."""
    stats = specjit.stats(function)
    assert not stats.fallbacks, specjit.explain(function)
    return stats.compiles


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def live_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def _dtype(value):
    """As a compiled program returns it: Python's and NumPy's 64 bits become 32."""
    return jax.dtypes.canonicalize_dtype(np.asarray(value).dtype)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if np.asarray(theirs).dtype.kind in "OUSb":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            assert (np.shape(ours), _dtype(ours)) == (np.shape(theirs), _dtype(theirs))
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def check(function, *args, **kwargs):
    """Compare with the plain call often enough to go through Python, then through C++."""
    expected = function.__wrapped__(*args, **kwargs)
    for _ in range(4):
        assert_same(result := function(*args, **kwargs), expected)
    return result


@functools.cache
def _write_bytecode():
    """Its processes write none, and each would spend a second compiling specjit."""
    compileall.compile_dir(Path(specjit.__file__).parent, quiet=1)


class Project:
    """A user's files, run in real subprocesses. A script prints JSON on its last line."""

    def __init__(self, directory, cache, may_fall_back=False):
        self.directory, self.cache, self.may_fall_back = directory, cache, may_fall_back
        _write_bytecode()

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, name, old, new):
        text = (self.directory / name).read_text()
        assert old in text
        (self.directory / name).write_text(text.replace(old, new))

    def move(self):
        self.directory = self.directory.rename(self.directory.with_name("moved"))

    def start(self, *arguments, **variables):
        environment = {**os.environ, "SPECJIT_CACHE_DIR": str(self.cache), **variables}
        return subprocess.Popen(
            [sys.executable, "-B", *map(str, arguments or ["main.py"])],
            cwd=self.directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def output(self, *arguments, **variables):
        """The exit code and all that it printed."""
        process = self.start(*arguments, **variables)
        output, self.errors = process.communicate(timeout=600)
        return process.returncode, output

    def finish(self, process):
        output, self.errors = process.communicate(timeout=600)
        assert process.returncode == 0, self.errors
        assert self.may_fall_back or "FallbackWarning" not in self.errors, self.errors
        return json.loads(output.splitlines()[-1])

    def run(self, *arguments, **variables):
        return self.finish(self.start(*arguments, **variables))
