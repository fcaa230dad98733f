"""Real processes, each a new machine, against a real S3 server."""

import itertools
import json
import socket

import pytest
from s3 import SECRET
from support import ROOT

pytestmark = pytest.mark.servers

MAIN = """
    import json, os, sys, warnings, jax, numpy as np, specjit

    warnings.simplefilter("always")
    warnings.simplefilter("ignore", specjit.FallbackWarning)
    seen = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="": seen.append((event.rpartition("/")[2], fun_name))
    )
    if os.environ.get("READ_ONLY"):
        specjit.set_cache_dir(os.environ["SPECJIT_CACHE_DIR"], read_only=True)
    x = np.arange(9, dtype="float32")

    @specjit.specialize(persist=True)
    def solve(x, n):
        return jax.numpy.sort(-x)[: n or None] * 2

    @specjit.specialize
    def masked(x, tag):
        return x.tolist()

    for n in json.loads(os.environ.get("NS", "[0]")):
        if os.environ.get("PRECOMPILE"):
            solve.precompile(x, n)
        assert solve(x, n).tolist() == (np.sort(-x)[: n or None] * 2).tolist()
    for tag in os.environ.get("TAGS", ""):
        masked(jax.device_put(x), tag)
    traced = {("jaxpr_trace_duration", name) for name in ("solve", "masked")} & set(seen)
    print(json.dumps([len(traced), seen.count(("backend_compile_duration", "jit(solve)"))]))
"""
COLD, WARM = [1, 1], [0, 0]


@pytest.fixture
def start(project, bucket):
    project.write("main.py", MAIN)
    numbers = itertools.count()

    def start(*arguments, machine=None, **variables):
        home = project.cache / (machine or str(next(numbers)))
        variables = {"SPECJIT_CACHE_DIR": bucket.url, "XDG_CACHE_HOME": str(home), **variables}
        return project.start(*arguments, **variables)

    return start


@pytest.fixture
def run(project, start):
    def run(*arguments, warns=None, **variables):
        result = project.finish(start(*arguments, **variables))
        assert project.errors.count("CacheWarning") == bool(warns), project.errors
        assert (warns or "") in project.errors and SECRET not in project.errors
        return result

    return run


def test_a_second_machine_loads_in_few_requests_and_then_in_none(run, bucket, project):
    assert run(TAGS="a", SPECJIT_CACHE_KEY="k") == [2, 1]
    bucket.requests.clear()
    assert run(machine="second", SPECJIT_CACHE_KEY="k") == WARM
    assert [method for method, _ in bucket.requests] == ["GET"] * 7  # Three are for the records.
    listings = [path for _, path in bucket.requests if "list-type" in path]
    assert all("prefix=team%2Findex%2F" in path or "journal" in path for path in listings)
    bucket.requests.clear()
    assert (run(machine="second", SPECJIT_CACHE_KEY="k"), bucket.requests) == (WARM, [])
    assert run(TAGS="a", SPECJIT_CACHE_KEY="k", READ_ONLY="1", machine="server") == WARM
    assert {method for method, _ in bucket.requests} == {"GET"}
    assert not (project.cache / "server").exists() and not list(project.directory.glob("s3*"))
    assert run() == COLD


def test_writers_lose_nothing_of_each_others(start, run, project):
    writers = [start(NS=f"[{n}]", TAGS=tag) for n, tag in enumerate("abcdef", 1)]
    assert [project.finish(writer)[1] for writer in writers] == [1] * 6
    assert [run(NS="[1, 2, 3, 4, 5, 6]", TAGS="abcdef") for _ in range(2)] == [WARM] * 2


def test_uploads_do_not_hold_up_the_call_and_are_flushed_at_exit(start, run, project, bucket):
    bucket.delay = {"PUT": 2}
    process = start(PYTHONUNBUFFERED="1")
    assert (json.loads(process.stdout.readline()), bucket.objects()) == (COLD, [])
    assert process.communicate()[1] == ""
    assert run() == WARM


@pytest.mark.parametrize("part", [".sjx", "payloads/", "index/", "journal/"])
def test_damage_warns_once_and_is_repaired(run, bucket, part):
    run(TAGS="a")
    for data in b"", b"SPECJITX" + bytes(200):
        for key in bucket.objects():
            if part in key:
                bucket.put(key, data)
        assert run(TAGS="a", warns="damaged") != WARM
    assert run(TAGS="a") == WARM


def test_a_store_that_is_forbidden_slow_or_down(run, bucket):
    bucket.forbidden = "GET", "HEAD", "PUT"
    assert run(TAGS="ab", warns="access is denied") == [2, 1]
    bucket.forbidden, bucket.delay = (), dict.fromkeys(["GET", "HEAD", "PUT"], 3)
    bucket.requests.clear()
    assert run(NS="[1, 2, 3]", warns="too slow") == [1, 3]
    assert len(bucket.requests) <= 4
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert (
            run(AWS_ENDPOINT_URL=f"http://127.0.0.1:{closed.getsockname()[1]}", warns="endpoint")
            == COLD
        )


def test_a_missing_bucket_is_not_an_empty_store(run, start, project, bucket):
    missing = "s3://missing-bucket/x"
    assert run(SPECJIT_CACHE_DIR=missing, warns="no such bucket") == COLD
    assert run(SPECJIT_CACHE_DIR=missing, READ_ONLY="1") == COLD
    assert "no such bucket" in project.errors
    for url, code, message in (missing, 1, "no such bucket"), (bucket.url, 0, "Nothing is stored"):
        listing = start("-m", "specjit", "list", url)
        assert message in "".join(listing.communicate()) and listing.returncode == code


LATE = """
    import runpy, sys, threading, jax, specjit

    def work():
        threading.main_thread().join()
        runpy.run_path("main.py")

    specjit.warm_start(sys.argv[1])
    threading.Thread(target=work).start()
"""


def test_a_worker_that_outlives_the_main_thread_stores_and_loads(run, project, bucket):
    project.write("late.py", LATE)
    assert [run("late.py", f"{bucket.url}/records") for _ in range(2)] == [COLD, WARM]


def test_precompile_fills_a_store_that_has_lost_its_entries(run, project, start, bucket):
    run(machine="builder")
    assert "Removed 1 executables" in start("-m", "specjit", "clear", bucket.url).communicate()[0]
    _, compiles = run(machine="builder", PRECOMPILE="1")  # It traces to find the guarded path.
    assert (compiles, run()) == (0, WARM)


@pytest.mark.parametrize(("fault", "value"), [("forbidden", ["PUT"]), ("delay", {"PUT": 600})])
def test_an_upload_that_failed_is_made_up(run, bucket, fault, value):
    setattr(bucket, fault, value)
    assert run(machine="builder", warns="Uploads to") == COLD
    bucket.forbidden, bucket.delay = (), {}
    assert [run(machine="builder"), run()] == [WARM, WARM]


FILES = """
    import json, sys, warnings, jax.numpy as jnp, specjit
    warnings.simplefilter("ignore", specjit.FallbackWarning)
    url, tag = sys.argv[1:]
    before = specjit.warm_start(url)
    specjit.specialize(lambda x, tag: x.tolist())(jnp.ones(1), tag)
    print(json.dumps([before, specjit.save(url)]))
"""


def test_save_warm_start_and_the_command_line(start, run, project, bucket):
    def command(*arguments, **variables):
        output, errors = start("-m", "specjit", *arguments, "--json", **variables).communicate()
        assert output, errors
        return json.loads(output)

    project.write("files.py", FILES)
    url = f"s3://{bucket.name}/records.msgpack"
    for writer in [start("files.py", url, tag, SPECJIT_CACHE_DIR="") for tag in "abcd"]:
        project.finish(writer)
    assert run("files.py", url, "e", SPECJIT_CACHE_DIR="") == [4, 5]
    assert len(command("list", url)) == 5
    run(machine="builder"), bucket.put("team/notes.txt", b"mine")
    executable, record = command("show")
    assert (executable["function"], record["kind"]) == ("solve", "record")
    assert "the function" in executable["depends_on"] and executable["path"].startswith(bucket.url)
    assert command("prune", bucket.url, "--older-than", "1")["removed_executables"] == 0
    assert command("clear")["removed_executables"] == 0
    assert command("clear", bucket.url, machine="builder") == {
        "removed_executables": 1,
        "removed_records": 1,
    }
    assert [key for key in bucket.objects() if key.startswith("team")] == ["team/notes.txt"]
    assert [run(machine="builder"), run()] == [WARM, WARM]
    bucket.forbidden = "GET", "HEAD"
    refused = start("-m", "specjit", "list")
    assert "access is denied" in refused.communicate()[1] and refused.returncode == 1


def test_the_ray_example(start, bucket, project):
    # Without this file, Ray asks the clouds' metadata services where it is, reporting or not.
    home = project.write("home/ray_bootstrap_config.yaml", "{}").parent
    local_only = {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    example = ROOT / "docs/examples/ray_workers.py"
    process = start(example, bucket.url, SPECJIT_CACHE_DIR="", **local_only)
    output, errors = process.communicate()
    ways = [line.split()[2] for line in output.splitlines() if line.startswith("Worker")]
    assert ways == ["compiled", "loaded", "loaded", "loaded"], errors
