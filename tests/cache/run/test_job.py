"""`specjit run` and `pytest --specjit` cover the whole job, and the whole process."""

import re

import pytest
from support import free_port

RUN = "-m", "specjit", "run"

WORK = """
    def work(n):
        import jax
        events = []
        listen = jax.monitoring.register_event_duration_secs_listener
        listen(lambda event, *_, **__: events.append(event))
        result = float(jax.jit(lambda x: x * n)(2.0))
        return result, sum("jaxpr_trace" in event for event in events)
"""


def test_children_store_load_and_count_in_the_summary(project):
    project.write("work.py", WORK)
    project.write(
        "main.py",
        """
        import json, multiprocessing, subprocess, sys, joblib
        from work import work

        def child(code):
            return json.loads(subprocess.check_output([sys.executable, "-c", code]))

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                found = pool.map(work, [1])
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found += pool.map(work, [2])
            found += joblib.Parallel(2)([joblib.delayed(work)(3)])
            found.append(child("import work; print([*work.work(4)])"))
            imported = child("import sys, json; print(json.dumps([*sys.modules]))")
            print(json.dumps([found, [it for it in imported if "jax" in it or "jit" in it]]))
        """,
    )
    temporary = project.write("temporary/kept", "").parent
    first, imported = project.run(*RUN, "main.py", TMPDIR=str(temporary))
    assert all(traces for _, traces in first) and len(imported) == 4
    found, _ = project.run(*RUN, "--report", "page.html", "main.py", TMPDIR=str(temporary))
    assert found == [[2.0 * n, 0] for n in (1, 2, 3, 4)]
    assert project.errors.count("specjit: 0.00 s tracing") == 1
    assert "in 4 processes" in project.errors and "0 compiled, 4 loaded" in project.errors
    assert (project.directory / "page.html").read_text().count("loaded from the store") == 4
    assert not any(temporary.glob("specjit*"))


def test_a_function_that_is_sent_to_a_librarys_worker_is_still_the_users(project):
    project.write(
        "main.py",
        """
        import dataclasses, jax, joblib
        K = 2
        @dataclasses.dataclass
        class Config:
            size: int
        f = jax.jit(lambda x: x * K * dataclasses.fields(Config)[0].type(1.5))
        print(joblib.Parallel(2)([joblib.delayed(lambda: float(f(1.0)))()]))
        """,
    )
    assert project.run(*RUN, "main.py") == [2]
    project.edit("main.py", "K = 2", "K = 4")
    assert project.run(*RUN, "main.py") == [4]
    project.edit("main.py", "size: int", "size: float")
    assert project.run(*RUN, "main.py") == [6]


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_pytest_plugin(project, workers):
    project.write("work.py", WORK)
    project.write(
        "test_it.py",
        """
        import os, pytest
        from work import work

        @pytest.mark.parametrize("n", [1, 2])
        def test_it(n):
            assert work(n)[0] == 2 * n
        """,
    )
    command = "-m", "pytest", "-W", "error", "-n", workers, "--specjit"
    for counts in "2 compiled, 0 loaded", "0 compiled, 2 loaded":
        code, output = project.output(*command)
        assert code == 0 and output.count(counts) == 1, output


def test_without_its_flag_the_plugin_imports_no_jax(project):
    project.write("test_it.py", "import sys\ndef test_it(): assert 'jax' not in sys.modules")
    code, output = project.output("-m", "pytest", "-p", "no:jaxtyping")
    assert code == 0 and "specjit-" in output and "specjit:" not in output


def test_a_warm_run_loads_in_other_threads_and_imports_no_compiler(project):
    project.write(
        "main.py",
        """
        import json, sys, threading, jax
        from specjit._ground.jax_api import serialization

        load, threads = serialization.load, []
        def noted(*given):
            threads.append(threading.current_thread().name)
            return load(*given)
        serialization.load = noted
        results = [jax.numpy.ones(3).sum()]
        for thread in threading.enumerate()[1:]:
            thread.join()
        if "other" not in sys.argv:
            results += [jax.jit(lambda x: x * n)(1.0) for n in range(3)]
        print(json.dumps([[*map(float, results)], threads, "specjit._compiler" in sys.modules]))
        """,
    )
    assert project.run(*RUN, "main.py") == [[3, 0, 1, 2], [], False]
    results, threads, has_compiler = project.run(*RUN, "main.py")
    assert results == [3, 0, 1, 2] and threads.count("specjit preload") >= 3 and not has_compiler
    assert project.run(*RUN, "main.py", JAX_NUM_CPU_DEVICES="2")[0] == results
    assert project.run(*RUN, "main.py", "other")[0] == [3]


def test_the_summary_says_why_a_function_was_traced_again(project):
    project.write(
        "main.py",
        """
        import jax, time
        SCALE = 2
        jax.jit(lambda x: x * SCALE)(1.0)
        jax.jit(lambda x: x * (time.time() > 0))(1.0)
        """,
    )
    project.output(*RUN, "main.py")
    assert "SCALE" not in project.errors and "with no cache at all" in project.errors
    project.edit("main.py", "= 2", "= 3")
    project.output(*RUN, "main.py")
    assert re.search(r"main.py:4\): SCALE: 2 -> 3\n +Nothing needs doing", project.errors)
    assert re.search(r"main.py:5\): .*reads a clock.*\n +Do that outside", project.errors)


def test_a_replayed_warning_follows_its_line(project):
    project.write("main.py", "import jax, warnings\njax.jit(lambda: warnings.warn('old'))()")
    for _ in "stored", "loaded":
        assert project.output(*RUN, "main.py")[0] == 0 and "main.py:2: UserW" in project.errors
    assert "0.00 s tracing" in project.errors
    project.edit("main.py", "import", "\nimport")
    assert project.output(*RUN, "main.py")[0] == 0 and "main.py:3: UserW" in project.errors


@pytest.mark.cpu
@pytest.mark.servers
def test_ranks_load_together_or_not_at_all(project):
    project.write(
        "main.py",
        """
        import json, sys, jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.distributed.initialize(f"localhost:{sys.argv[1]}", 2, int(sys.argv[2]))
        sharding = NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d"))
        x = jax.make_array_from_callback((8,), sharding, np.arange(8.0).__getitem__)
        names = []
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, fun_name="", **__: names.append(fun_name)
        )
        def total(x):
            return x.sum()
        print(json.dumps([float(jax.jit(total)(x)), "total" in names]))
        """,
    )

    def run(second_cache):
        port, caches = free_port(), (project.cache, project.cache.with_name(second_cache))
        ranks = [
            project.start(*RUN, "main.py", port, rank, SPECJIT_CACHE_DIR=str(cache))
            for rank, cache in enumerate(caches)
        ]
        return [*map(project.finish, ranks)]

    assert [run("a"), run("a"), run("b")] == [[[28, traced]] * 2 for traced in (True, False, True)]
