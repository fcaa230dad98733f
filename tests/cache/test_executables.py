import contextlib
import ctypes
import datetime
import errno
import logging
import os
import random
import shutil
import time
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from support import ROOT, check

import specjit
from specjit import CacheWarning, specialize
from specjit._cache import entries
from specjit._jax import serialization

x = np.ones(3, "float32")


def double(x):
    return x * 2


@pytest.fixture
def directory(tmp_path):
    specjit.set_cache_dir(tmp_path / "cache")
    return tmp_path / "cache"


def loads(plain=double, argument=x):
    """Whether a new function, as in a new process, finds its executable."""
    check(f := specialize(plain, persist=True), argument)
    return specjit.stats(f).disk_hits == 1


def test_the_default_directory_is_private(tmp_path):
    specialize(double, persist=True).precompile(jax.ShapeDtypeStruct((3,), "float32"))
    assert loads()
    assert (tmp_path / "xdg/specjit").stat().st_mode & 0o777 == 0o700


def test_a_directory_that_anyone_can_write_to_is_refused(directory):
    assert not loads()
    directory.chmod(0o777)
    with pytest.warns(CacheWarning, match=f"{directory}.*any user can write"):
        assert not loads()


def test_damage_is_never_run_and_is_replaced(directory):
    loads()
    (entry,), rng = directory.glob("*.sjx"), random.Random(0)
    for attempt in range(12):
        data = bytearray(entry.read_bytes())
        if attempt < 3:
            data = data[: [0, 20, len(data) // 2][attempt]]
        else:
            data[rng.randrange(48 if attempt < 7 else len(data))] ^= 1 << rng.randrange(8)
        entry.write_bytes(data)
        assert (loads(), loads()) == (False, True)


def test_an_entry_under_another_name_is_not_used(directory):
    loads()
    (first,) = directory.glob("*.sjx")
    loads(argument=x[:2])
    (second,) = set(directory.glob("*.sjx")) - {first}
    shutil.copy(first, second)
    assert not loads(argument=x[:2])


def test_the_version_1_sample_is_listed_and_harmless(directory):
    loads()
    (entry,) = directory.glob("*.sjx")
    shutil.copy(ROOT / "tests/samples/executable-v1.sjx", entry)
    assert entries.decode(entry.read_bytes())[0]["function"] == "double"
    assert (loads(), loads()) == (False, True)


def test_a_full_disk_warns_once(directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(CacheWarning, match="No space") as caught:
        assert not loads() and not loads()
    assert len(caught) == 1
    assert [path.name for path in directory.iterdir()] == ["locks"]


def test_the_least_recently_used_entries_go_first(directory):
    loads(argument=x[:1])
    (entry,) = directory.glob("*.sjx")
    specjit.set_cache_dir(directory, max_size=int(entry.stat().st_size * 2.5))
    assert [loads(argument=x[:n]) for n in (2, 1, 3, 1, 2)] == [False, True, False, True, False]
    assert len(list(directory.glob("*.sjx"))) == 2


def test_another_cpu_misses(directory, monkeypatch):
    loads()
    monkeypatch.setattr(serialization, "hardware_fingerprint", lambda devices: 1)
    assert not loads()


STREAM, COUNTS, RNG = iter([1]), [], np.random.default_rng(0)


def local_import(x):
    import time as clock

    return x + 0 * clock.time()


@pytest.mark.parametrize(
    ("plain", "cause"),
    [
        (lambda x: x * len(Path(__file__).read_text()), "opens a file"),
        (lambda x: x * os.path.exists("missing"), "file system"),
        (lambda x: x + 0 * time.time(), "clock"),
        (lambda x, now=time.monotonic: x + 0 * now(), "clock"),
        (local_import, "clock"),
        (lambda x: x + 0 * datetime.datetime.now().year, "clock"),
        (lambda x, clock=datetime.date: x + 0 * clock.today().year, "clock"),
        (lambda x: x + 0 * np.datetime64("now").item().year, "clock"),
        (lambda x: x * len(Path.__subclasses__()), "looks names up"),
        (lambda x: x + 0 * random.random(), "random"),
        (lambda x: x + 0 * np.random.rand(), "random"),
        (lambda x: x + 0 * np.random.default_rng().normal(), "random"),
        (lambda x: x + 0 * random.Random().random(), "random"),
        (lambda x: x + uuid.uuid4().version, "random"),
        (lambda x: x + 0 * RNG.normal(), "changed .*RNG"),
        (lambda x: x + hash("a") % 2, r"hash\(\)"),
        (lambda x: x * len(os.environ.copy()), "environment"),
        (lambda x: x + globals()["x"], "looks names up"),
        (lambda x: x if STREAM else -x, "STREAM is a list_iterator"),
        (lambda x: COUNTS.append(1) or x, "changed .*COUNTS"),
    ],
)
def test_what_cannot_be_fingerprinted_runs_and_is_not_stored(directory, plain, cause):
    f = specialize(plain, persist=True)
    with pytest.warns(CacheWarning, match=cause) as caught:
        check(f, x), check(f, x[:1])
    assert (len(caught), list(directory.glob("*.sjx"))) == (1, [])
    assert "not stored" in specjit.explain(f)


def test_harmless_things_do_not_prevent_storing(directory):
    class Handler(logging.Handler):
        def emit(self, record):
            self.last = time.time()

    class Model:
        def fit(self):
            return time.time()

        def apply(self, x):
            logger.warning("tracing")
            return x + np.random.default_rng(0).normal() + scipy.stats.norm.ppf(0.2)

    logger, model = logging.Logger("quiet"), Model()
    logger.addHandler(Handler())
    assert [loads(lambda x: model.apply(x)) for _ in range(2)] == [False, True]


MAIN = """
    import os, signal, sys, time, specjit
    if sys.argv[1] == "dies":
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    f = specjit.specialize(lambda x: x * 2, persist=True)
    print("ready", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    print([float(f(1.0)), specjit.stats(f).compiles])
"""


def test_one_process_compiles_and_a_dead_holder_blocks_nobody(project):
    project.write("main.py", MAIN)
    go = project.write("go", "")
    dead = project.start("main.py", "dies")
    dead.communicate()
    assert dead.returncode < 0
    go.unlink()
    together = [project.start("main.py", "lives") for _ in range(4)]
    assert [process.stdout.readline() for process in together] == ["ready\n"] * 4
    go.touch()
    assert sorted(map(project.finish, together)) == [[2, 0], [2, 0], [2, 0], [2, 1]]
    assert not list(project.cache.glob("*tmp"))


def test_a_read_only_directory_serves_its_entries(directory):
    loads(), loads(lambda x: x if x[0] > 0 else -x)
    before = sorted(directory.rglob("*"))
    with read_only(directory):
        assert loads()
        with pytest.warns(CacheWarning, match="Permission denied") as caught:
            assert not loads(argument=x[:1]) and not loads(argument=x[:2])
    assert (len(caught), sorted(directory.rglob("*"))) == (1, before)


@contextlib.contextmanager
def read_only(directory):
    """Root may write anywhere, so it gives up its right to in this thread."""
    paths, libc = [directory, *directory.rglob("*")], ctypes.CDLL(None)
    for path in paths:
        path.chmod(0o555)
    header, rights = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if is_root := os.geteuid() == 0:
        libc.capget(header, rights)
        fewer = (ctypes.c_uint32 * 6)(rights[0] & ~0b10, *rights[1:])  # CAP_DAC_OVERRIDE
        assert libc.capset(header, fewer) == 0
    try:
        yield
    finally:
        if is_root:
            libc.capset(header, rights)
        for path in paths:
            path.chmod(0o700)
