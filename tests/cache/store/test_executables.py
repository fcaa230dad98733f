import collections
import contextlib
import ctypes
import datetime
import errno
import fcntl
import json
import locale
import logging
import os
import random
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import ROOT, check

import specjit
from specjit import CacheWarning, FallbackWarning, specialize
from specjit._cache.cli.main import main
from specjit._cache.store.byte_store import DirectoryStore
from specjit._ground.jax_api import serialization

x = jnp.ones(3)


def double(x):
    return x * 2


@pytest.fixture
def directory(tmp_path):
    specjit.set_cache_dir(tmp_path / "cache")
    return tmp_path / "cache"


def loads(plain=double, argument=x, **options):
    """Whether a new function, as in a new process, needs no trace."""
    check(f := specialize(plain, persist=True, **options), argument)
    return "loaded from the store" in specjit.explain(f)


def test_the_default_directory_is_private(tmp_path):
    specialize(double, persist=True).precompile(jax.ShapeDtypeStruct((3,), "float32"))
    assert loads()
    assert (tmp_path / "xdg/specjit").stat().st_mode & 0o777 == 0o700


def test_a_directory_that_anyone_can_write_to_is_refused(directory):
    assert not loads()
    directory.chmod(0o777)
    with pytest.warns(CacheWarning, match=f"{directory}.*any user can write"):
        assert not loads()


@pytest.mark.parametrize("kind", ["*.sjx", "payloads/*", "index/*/*"])
def test_damage_is_never_run_and_is_replaced(directory, kind):
    loads()
    rng = random.Random(0)
    for attempt in range(12):
        for entry in directory.glob(kind):
            data = bytearray(entry.read_bytes())
            if attempt < 3:
                data = data[: [0, 20, len(data) // 2][attempt]]
            else:  # Without a key, nothing reads the signature in bytes 48 to 80.
                at = rng.randrange(48) if attempt < 7 else rng.randrange(80, len(data))
                data[at] ^= 1 << rng.randrange(8)
            entry.write_bytes(data)
        assert (loads(), loads()) == (False, True)


def test_an_entry_under_another_name_is_not_used(directory):
    loads()
    (first,) = directory.glob("*.sjx")
    loads(argument=x[:2])
    (second,) = set(directory.glob("*.sjx")) - {first}
    shutil.copy(first, second)
    assert not loads(argument=x[:2])


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("executable-v1.sjx", f"{'a' * 16}-{'b' * 32}-{'c' * 16}.sjx"),
        ("executable-v2.sjx", f"{'a' * 32}.sjx"),
    ],
)
def test_each_formats_sample_is_listed_and_harmless(directory, sample, name, capsys):
    loads()
    (entry,) = directory.glob("*.sjx")
    shutil.copy(ROOT / "tests/samples" / sample, entry)
    assert (loads(), loads()) == (False, True)
    shutil.copy(ROOT / "tests/samples" / sample, directory / name)
    assert main(["show", "--json"]) == main(["clear"]) == 0
    items = json.JSONDecoder().raw_decode(capsys.readouterr().out)[0]
    assert [item["function"] for item in items] == ["double", "double"]
    assert not list(directory.glob("*.sjx"))


def test_a_full_disk_warns_once(directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(CacheWarning, match="No space") as caught:
        assert not loads() and not loads()
    assert len(caught) == 1
    assert [path.name for path in directory.iterdir()] == ["locks"]


def test_the_least_recently_used_entries_go_first(directory):
    def size():
        return sum(p.stat().st_size for p in directory.rglob("*.s[je]*"))

    def loads_length(n):
        return loads(lambda x: jnp.sort(jnp.tanh(x)), jnp.ones(n))

    loads_length(11)
    specjit.set_cache_dir(directory, max_size=(limit := size() * 5))
    for n in range(12, 24):
        assert not loads_length(n) and loads_length(11) and size() <= limit
    assert [loads_length(n) for n in (23, 12)] == [True, False]


def test_a_miss_lists_only_its_own_signature_and_a_load_reads_three_files(directory, monkeypatch):
    for n in 1, 2:
        loads(argument=x[:n])
    used = collections.defaultdict(set)
    for name in "list", "read":
        original = getattr(DirectoryStore, name)

        def noting(store, path, *rest, name=name, original=original):
            used[name].add(path)
            return original(store, path, *rest)

        monkeypatch.setattr(DirectoryStore, name, noting)
    assert not loads()
    assert [path.count("/") for path in used["list"]] == [1, 1]  # Its manifests, and its history.
    used.clear()
    assert loads()
    assert (len(used["list"]), len(used["read"])) == (1, 3)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock(directory, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.delattr(time, "sleep")
    guarded = lambda x: x if x[0] > 0 else -x
    assert (loads(guarded), loads(guarded)) == (False, True)
    assert specjit.save(directory / "file") == specjit.warm_start(directory / "file") == 1


def test_another_cpu_misses(directory, monkeypatch):
    loads()
    monkeypatch.setattr(serialization, "hardware_fingerprint", lambda devices: 1)
    assert not loads()


COUNTS, RNG = [], np.random.default_rng(0)


def local_import(x):
    import time as clock

    return x + 0 * clock.time()


READ_ON_EACH_CALL = [
    (lambda x: x * len(Path(__file__).read_text()), "opens a file"),
    (lambda x: x * os.path.exists("missing"), "file system"),
    (lambda x: x + 0 * time.time(), "clock"),
    (lambda x, now=time.monotonic: x + 0 * now(), "clock"),
    (local_import, "clock"),
    (lambda x: x + 0 * datetime.datetime.now().year, "clock"),
    (lambda x, clock=datetime.date: x + 0 * clock.today().year, "clock"),
    (lambda x: x + 0 * np.datetime64("now").item().year, "clock"),
    (lambda x: x + 0 * random.random(), "random"),
    (lambda x: x + 0 * np.random.rand(), "random"),
    (lambda x: x + 0 * np.random.default_rng().normal(), "random"),
    (lambda x: x + 0 * random.Random().random(), "random"),
    (lambda x: x + uuid.uuid4().version, "random"),
    (lambda x: x + 0 * RNG.normal(), "changed .*RNG"),
]
READ_WHEN_TRACING = [
    (lambda x: x * len(Path.__subclasses__()), "looks names up"),
    (lambda x: x + hash("a") % 2, r"hash\(\)"),
    (lambda x: x * len(os.environ.copy()), "environment"),
    (lambda x: x + eval("1"), "looks names up"),
    (lambda x: x * (os.getcwd() != ""), r"not known to be pure \(os.getcwd\)"),
    (lambda x: x * len(locale.setlocale(locale.LC_ALL)), r"pure \(locale.setlocale\)"),
]


@pytest.mark.parametrize(
    ("plain", "cause", "auto"),
    [
        *((*case, False) for case in READ_ON_EACH_CALL + READ_WHEN_TRACING),
        *((*case, True) for case in READ_WHEN_TRACING),
        (lambda x: COUNTS.append(1) or x + 0 * len(COUNTS), "changed .*COUNTS", False),
    ],
)
def test_what_cannot_be_fingerprinted_is_always_traced(directory, plain, cause, auto):
    f = specialize(plain, persist=True, auto=auto)
    with pytest.warns(CacheWarning, match=cause) as caught:
        check(f, x), check(f, x[:1])
    assert (len(caught), list(directory.glob("index/*"))) == (1, [])
    assert "only its machine code is stored" in specjit.explain(f)


@pytest.mark.parametrize("plain", [plain for plain, _ in READ_ON_EACH_CALL])
def test_what_is_read_on_each_call_falls_back(directory, plain):
    with pytest.warns(FallbackWarning, match="on each call") as caught:
        check(f := specialize(plain, persist=True), x)
    assert (len(caught), specjit.stats(f).fallbacks) == (1, 4)


def test_a_trace_counter_does_not_prevent_storing(directory):
    traces = []
    assert [loads(lambda x: traces.append(1) or x * 2) for _ in range(2)] == [False, True]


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
    (abandoned,) = project.cache.glob("*tmp")
    os.utime(abandoned, (0, 0))
    assert main(["prune", str(project.cache)]) == 0 and not abandoned.exists()


def test_a_read_only_directory_serves_its_entries(directory):
    loads(), loads(lambda x: x if x[0] > 0 else -x)
    before = sorted(directory.rglob("*"))
    with read_only(directory):
        assert loads()
        with pytest.warns(CacheWarning, match="Permission denied") as caught:
            assert not loads(argument=x[:1]) and not loads(argument=x[:2])
    assert (len(caught), sorted(directory.rglob("*"))) == (1, before)


def test_read_only_writes_nothing_and_warns_of_nothing(directory, caplog):
    def state():
        return {path: path.stat().st_mtime_ns for path in directory.parent.rglob("*")}

    loads()
    before = state()
    for place in directory, directory.with_name("missing"):
        specjit.set_cache_dir(place, read_only=True)
        assert loads() == (place == directory)
        assert not loads(lambda x: x if x[0] > 0 else -x) and not loads(local_import, auto=False)
    specjit.set_cache_dir(None)
    assert (state(), caplog.text) == (before, "")


@pytest.mark.skipif(os.geteuid() != 0, reason="gives files away")
def test_a_cache_that_one_user_built_serves_another(directory):
    loads()
    subprocess.run(["chmod", "-R", "a+rX", directory], check=True)
    subprocess.run(["chown", "-R", "54321:54321", directory], check=True)
    specjit.set_cache_dir(directory, read_only=True)
    with without_roots_rights():
        assert loads() and not loads(argument=x[:1])


@contextlib.contextmanager
def read_only(directory):
    paths = [directory, *directory.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        with without_roots_rights():
            yield
    finally:
        for path in paths:
            path.chmod(0o700)


@contextlib.contextmanager
def without_roots_rights():
    """In this thread, gives up CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH and CAP_FOWNER."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header, rights = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, rights)
    assert libc.capset(header, (ctypes.c_uint32 * 6)(rights[0] & ~0b1110, *rights[1:])) == 0
    try:
        yield
    finally:
        libc.capset(header, rights)
