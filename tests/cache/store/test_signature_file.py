import errno
import os
import shutil
import signal
import warnings

import jax
import jax.numpy as jnp
import msgpack
import pytest
from support import ROOT, check

import specjit
from specjit import CacheWarning, FallbackWarning, SpecjitError, specialize
from specjit._cache.miss import decisions
from specjit._cache.store import signature_file
from specjit._cache.store.byte_store import DirectoryStore
from specjit._compiler.trace import search
from specjit._compiler.trace.failure import TraceFailure

x = jnp.array([1.0, -2.0, 3.0])


def mask(x, secret="hunter2"):
    return x.tolist()


def learn(plain=mask, *arguments):
    f = specialize(plain)
    with pytest.warns(FallbackWarning):
        f(x, *arguments)
    return f


MAIN = """
    import json, logging, jax, jax.numpy as jnp, specjit
    import helpers

    traces = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="": traces.append(fun_name) if "trace" in event else None
    )
    CALLS, LOG, STREAM = [], logging.getLogger(), iter([])

    @specjit.specialize(static="names")
    def report(x, names):
        CALLS.append(1)
        return helpers.pick(x) * len(names) if (LOG or STREAM) and "a" in {"a", "b"} else x

    @specjit.specialize
    def learned(x, n):
        return x[:n] if x[0] > 0 else x

    x = jnp.array([1.0, -1.0])
    report(x, {"p", "q", "r"}), learned(x, 1)
    specjit.lax.fori_loop(0, 2, lambda i, v: v + [1, 2][i], 0)
    print(json.dumps({"traces": traces.count("report"), **specjit.stats().as_dict()}), flush=True)
    import os; os._exit(0)
"""


@pytest.mark.falls_back
def test_records_travel_and_lapse(project):
    project.write("main.py", MAIN)
    project.write("helpers.py", "def pick(x):\n    return x.tolist()\n")
    cold = project.run(PYTHONHASHSEED="1")
    assert cold["traces"] and cold["failed_traces"] and not cold["disk_hits"]
    project.move()
    project.edit("helpers.py", "def pick(x):", "# A comment.\n\ndef pick(x):  # Another.")
    warm = project.run(PYTHONHASHSEED="2")
    assert (warm["traces"], warm["failed_traces"], warm["disk_hits"]) == (0, 0, 3)
    project.edit("helpers.py", "x.tolist()", "x * (x > 0)")
    mended = project.run()
    assert (mended["compiles"], mended["fallbacks"], mended["disk_hits"]) == (2, 1, 2)


def test_warm_start_works_after_definition_and_lapses_with_jax(tmp_path, monkeypatch):
    learn()
    later = specialize(mask)
    assert specjit.warm_start(tmp_path / "missing") == 0
    assert (
        specjit.save(tmp_path / "new" / "file")
        == specjit.warm_start(tmp_path / "new" / "file")
        == 1
    )
    with pytest.warns(FallbackWarning, match="from a stored record"):
        check(later, x)
    assert (specjit.stats(later).failed_traces, specjit.stats(later).disk_hits) == (0, 1)
    monkeypatch.setattr(jax, "__version__", "99")
    assert specjit.stats(learn()).failed_traces == 2


def test_the_file_is_plain_data_without_secrets(tmp_path):
    learn(lambda x, secret: {}[secret] if isinstance(x, jax.core.Tracer) else x, "hunter2")
    specjit.save(tmp_path / "file")
    data = (tmp_path / "file").read_bytes()
    assert b"hunter2" not in data and str(ROOT).encode() not in data
    document = msgpack.unpackb(data)
    assert (document["format"], document["version"]) == ("specjit-signatures", 1)
    assert document["records"][0]["eager"] is True


def test_cache_clear_forgets_records(tmp_path):
    specjit.set_cache_dir(tmp_path)
    f = learn()
    assert specjit.warm_start(tmp_path / signature_file.NAME) == 1
    f.cache_clear()
    assert signature_file.read(DirectoryStore(tmp_path), signature_file.NAME) == {}
    with pytest.warns(FallbackWarning):
        f(x)


def test_nothing_is_written_unless_asked(tmp_path):
    learn()
    assert list(tmp_path.iterdir()) == []


def test_the_version_1_sample_opens_whole(tmp_path):
    path = shutil.copy(ROOT / "tests/samples/signatures-v1.msgpack", tmp_path)
    assert specjit.warm_start(path) == 2
    learn()
    assert specjit.save(path) == 3
    eager, helped, _ = signature_file.read(
        DirectoryStore(tmp_path), "signatures-v1.msgpack"
    ).values()
    assert (eager.function, eager.eager) == ("masked", True)
    assert (helped.function, helped.literals, helped.guarded) == ("helped", (1,), True)


def test_the_sample_with_the_optional_fields_opens_whole():
    records = signature_file.read(DirectoryStore(ROOT / "tests/samples"), "signatures-v1b.msgpack")
    fields = [(r.function, r.eager, r.strategies, len(r.path)) for r in records.values()]
    assert fields == [("masked", True, 2, 0), ("helped", False, 2, 32)]


@pytest.mark.parametrize("plain", [mask, lambda x: x + 1])
@pytest.mark.falls_back
def test_an_eager_record_of_older_strategies_is_tried_once_more(tmp_path, monkeypatch, plain):
    def run():
        specjit.set_cache_dir(tmp_path)  # Reads the records, as a new process would.
        jax.clear_caches()
        with warnings.catch_warnings(action="ignore"):
            check(f := specialize(plain), x)
        return specjit.stats(f).failed_traces + specjit.stats(f).compiles

    with monkeypatch.context() as older:
        older.setattr(decisions, "VERSION", 1)
        older.setattr(search.Search, "run", refuse_everything)
        assert [run(), run()] == [0, 0]
    assert [run(), run()] == ([2, 0] if plain is mask else [1, 1])


def refuse_everything(search, hint):
    return TraceFailure(TypeError("not yet"))


WRITER = """
    import os, signal, sys, warnings, jax.numpy as jnp, specjit
    warnings.simplefilter("ignore")
    f = specjit.specialize(lambda x, tag: x.tolist())
    f(jnp.ones(1), sys.argv[1])
    if sys.argv[1] == "killed":
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    print("ready", flush=True)
    while not os.path.exists("go"):
        __import__("time").sleep(0.01)
    print(specjit.save("shared"))
"""


def test_sixteen_writers_lose_nothing_and_a_killed_one_harms_nothing(project):
    project.write("main.py", WRITER)
    writers = [project.start("main.py", f"tag{i}", SPECJIT_CACHE_DIR="") for i in range(16)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 16
    project.write("go", "")
    assert sorted(map(project.finish, writers)) == list(range(1, 17))
    killed = project.start("main.py", "killed", SPECJIT_CACHE_DIR="")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert specjit.warm_start(project.directory / "shared") == 16
    learn()
    assert specjit.save(project.directory / "shared") == 17


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-9],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"mask", b"musk"),
        lambda data: b"\xc1" + data[1:],
    ],
)
def test_a_damaged_file_warns_and_is_repaired(tmp_path, damage):
    learn()
    specjit.save(path := tmp_path / "file")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(CacheWarning, match=f"{path}.*damaged"):
        assert specjit.warm_start(path) == 0
    assert specjit.save(path) == specjit.warm_start(path) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"my notes", "not a specjit"),
        (msgpack.packb({"format": "other", "records": []}), "not a specjit"),
        (msgpack.packb({"format": "specjit-signatures", "version": 2}), "newer format version 2"),
    ],
)
def test_a_foreign_or_newer_file_is_never_overwritten(tmp_path, data, cause):
    (path := tmp_path / signature_file.NAME).write_bytes(data)
    with pytest.warns(CacheWarning, match=f"{path}.*{cause}") as caught:
        specjit.set_cache_dir(tmp_path)
    learn(), learn(mask, "another")
    with pytest.raises(SpecjitError, match=cause):
        specjit.save(path)
    assert (len(caught), path.read_bytes()) == (1, data)


def test_a_full_disk_or_an_unusable_directory_warns_once(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", full)
    for directory, cause in (tmp_path / "full", "No space"), (tmp_path / "file/below", "Not a dir"):
        with pytest.warns((CacheWarning, FallbackWarning)) as caught:
            specjit.set_cache_dir(directory)
            check(f := specialize(mask), x), check(f, x[:2])
        (message,) = [str(w.message) for w in caught if w.category is CacheWarning]
        assert str(directory) in message and cause in message
        with pytest.raises(OSError, match=cause):
            specjit.save(directory / "explicit")
    assert not list(tmp_path.glob("full/*tmp"))
