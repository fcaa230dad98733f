"""`specjit run` spares the cycle collector only where the program cannot notice."""

import pytest

RUN = "-m", "specjit", "run"


def test_the_program_has_the_usual_collector(project):
    project.write(
        "own.py",
        """
        import weakref
        class Cycle:
            def __init__(self):
                self.me = self
        alive = weakref.WeakSet()
        for _ in range(200_000):
            alive.add(Cycle())
        """,
    )
    project.write(
        "main.py",
        """
        import gc, json, weakref, own
        is_flat, cycle = len(own.alive) < 20_000, own.Cycle()
        reference, before = weakref.ref(cycle), gc.get_stats()[1]["collections"]
        import jax
        collections = gc.get_stats()[1]["collections"] - before
        del cycle
        gc.collect()
        seen = [is_flat, reference() is None, gc.isenabled(), gc.get_threshold()]
        seen.append(gc.get_freeze_count() < 2000)
        gc.freeze()
        import equinox
        print(json.dumps([collections, *seen, gc.get_freeze_count() > 100_000]))
        """,
    )
    (usual, *expected), (collections, *seen) = project.run(), project.run(*RUN, "main.py")
    assert seen == expected and all(seen) and collections < usual / 2


ENDINGS = {
    "nothing": "",
    "file": "box.file = open('out', 'w'); box.file.write('kept')",
    "archive": "box.file = gzip.open('out', 'wb'); box.file.write(b'kept')",
    "stdout": "box.file = open(1, 'w', closefd=False); box.file.write('kept')",
    "del": "box.held = Goodbye()",
    "generator": "box.held = generator(); next(box.held)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_happens_at_exit_still_does(project, ending):
    project.write(
        "main.py",
        """
        import atexit, gzip, sys, types
        box = types.SimpleNamespace()
        box.me = box
        import jax
        jax.jit(lambda x: x * 2)(1.0)
        atexit.register(print, "handler")

        class Goodbye:
            def __del__(self, write=sys.stdout.write):
                write("goodbye")

        def generator(write=sys.stdout.write):
            try:
                yield
            finally:
                write("closed")

        exec(sys.argv[1])
        """,
    )

    def run(*command):
        output, file = project.output(*command, ENDINGS[ending]), project.directory / "out"
        size = file.exists() and file.stat().st_size
        file.unlink(missing_ok=True)
        return output, size

    assert run(*RUN, "main.py") == run("main.py")


def test_the_exit_is_spared_if_nothing_is_left_to_do(project):
    project.write(
        "main.py",
        """
        import gc, json, jax
        from specjit._cache.run import collector
        jax.jit(lambda x: x * 2)(1.0)
        with open("out", "w"):
            collector.spare_exit()
        with_a_file = gc.get_freeze_count()
        collector.spare_exit()
        print(json.dumps([with_a_file > 2000, gc.get_freeze_count() > 2000]))
        """,
    )
    assert project.run(*RUN, "main.py") == [False, True]
