"""A `jax.distributed` job of two real processes, each with a cache directory of its own."""

import shutil

import pytest
from support import free_port

pytestmark = [pytest.mark.cpu, pytest.mark.servers]

PRELUDE = """
    import faulthandler, json, os, sys, warnings
    faulthandler.dump_traceback_later(300, exit=True)
    import jax, jax.numpy as jnp, numpy as np, specjit
    from jax.experimental.multihost_utils import process_allgather
    from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
    from specjit._cache.miss import agreement

    rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
    agreement.WAIT_SECONDS = float(os.environ.get("WAIT", 600))
    warnings.simplefilter("error", specjit.CacheWarning)
    specjit.set_n_cpu_devices(1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh, seen, report = Mesh(np.array(jax.devices()), "d"), [], {}
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="": seen.append((event.rpartition("/")[2], fun_name))
    )

    def spread(values, *spec, mesh=mesh):
        sharding = NamedSharding(mesh, P(*spec or "d"))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def note(name):
        traced = ("jaxpr_trace_duration", name) in seen
        report[name] = [traced, seen.count(("backend_compile_duration", f"jit({name})"))]
"""

PROGRAMS = """
    @specjit.specialize(persist=True)
    def step(x):
        total = x.sum()
        return total if total > 0 else -total.astype(int)

    @specjit.specialize(persist=True)
    def hidden(x):
        total = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("d"))).sum()
        return total * 2

    @specjit.specialize(persist=True)
    def alone(x):
        return x + 1

    for k in 1, -10, 100:
        assert float(step(spread(np.arange(1, 5, dtype="f4") * k))) == 10 * abs(k)
    note("step")
    assert float(hidden(np.ones(4, "f4"))) == 8
    note("hidden")
    if rank == 1:
        assert float(alone(1.0)) == 2
        note("alone")
    print(json.dumps(report))
"""


def job(project, *command, shared=False, **variables):
    port = free_port()
    directories = [str(project.cache / str(0 if shared else rank)) for rank in (0, 1)]
    ranks = [
        project.start(*command, "main.py", rank, port, SPECJIT_CACHE_DIR=directory, **variables)
        for rank, directory in enumerate(directories)
    ]
    try:
        return [project.finish(process) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def test_all_ranks_load_or_none_does(project):
    project.write("main.py", PRELUDE + PROGRAMS)
    cold = {"step": [True, 2], "hidden": [True, 1]}
    warm = {"step": [False, 0], "hidden": [True, 0]}
    assert job(project) == [cold, cold | {"alone": [True, 1]}]
    assert job(project) == [warm, warm | {"alone": [False, 0]}]
    shutil.rmtree(project.cache / "1")
    assert job(project) == [cold, cold | {"alone": [True, 1]}]
    shutil.rmtree(project.cache / "0/index")
    traced = {"step": [True, 0], "hidden": [True, 0]}
    assert job(project) == [traced, traced | {"alone": [False, 0]}]


def test_ranks_that_share_a_directory_wait_for_no_lock(project):
    project.write("main.py", PRELUDE + PROGRAMS)
    assert [rank["step"] for rank in job(project, shared=True)] == [[True, 2]] * 2


SHARING = """
    @specjit.specialize(persist=True)
    def total(x):
        return jnp.sort(x).sum()

    @specjit.specialize(persist=True)
    def by_rank(x):
        return x * (rank + 2)

    assert float(total(x := spread(np.ones(4, "f4")))) == 4
    assert by_rank(x).addressable_data(0).tolist() == [rank + 2] * 2
    note("total"), note("by_rank")
    print(json.dumps([*report.values()]))
"""


def test_the_first_rank_compiles_for_both_if_asked(project):
    project.write("main.py", PRELUDE + SHARING)
    runs = [job(project, JAX_SHARE_BINARY_BETWEEN_HOSTS="1") for _ in range(2)]
    assert runs[0] == [[[True, 1], [True, 1]], [[True, 0], [True, 1]]]
    assert runs[1] == [[[False, 0]] * 2] * 2


LONE = """
    SETTINGS = {"verbose": 0}

    @specjit.specialize(persist=True)
    def total(x):
        return x.sum() if SETTINGS["verbose"] >= 0 else x

    x = spread(np.ones(4, "f4"))
    if os.environ.get("WAIT") and rank == 1:
        __import__("time").sleep(3)
    for SETTINGS["verbose"] in 0, rank:  # Only one rank's facts change.
        assert float(total(x)) == 4
    note("total")
    print(json.dumps(report["total"]))
"""


def test_a_rank_that_misses_alone_or_comes_late(project):
    project.write("main.py", PRELUDE + LONE)
    assert job(project) == [[True, 1]] * 2
    assert job(project) == [[False, 0], [True, 0]]
    first, second = job(project, WAIT="0.5")
    assert first == second and first[0]


OUT_OF_STEP = """
    warnings.simplefilter("ignore", specjit.FallbackWarning)
    SETTINGS, x = {"verbose": 0}, spread(np.arange(1, 5, dtype="f4"))
    minus, one = spread(-np.arange(1, 5, dtype="f4")), spread(np.ones(1, "f4"), None)

    def guarded(x):
        total = x.sum() + min(SETTINGS["verbose"], 0)
        return total if total > 0 else -total.astype(int)

    def eager(x):
        total = guarded(x)
        return total * len(total.reshape(1).tolist())

    def hidden(x):
        return guarded(jax.jit(jax.lax.with_sharding_constraint, static_argnums=1)(x, ROWS))

    def by_a_replicated_array(x, sign):
        return x.sum() + min(SETTINGS["verbose"], 0) if sign[0] > 0 else x

    def change(f, ranks=(1,)):
        SETTINGS["verbose"] += rank in ranks

    def evict(f):
        for length in range(1, 3 * rank):
            f(np.ones(length, "f4"))

    def case(name, plain, disturb, *arguments, outer=lambda f: f, **options):
        SETTINGS["verbose"] = 0
        f = specjit.specialize(lambda *args: plain(*args), **options)
        try:
            for _ in range(3):
                outer(f)(*arguments)
            disturb(f)
            report[name] = [float(outer(f)(*arguments)) for _ in range(2)]
        except specjit.SpecjitError as error:
            report[name] = str(error)
        assert float(jax.jit(jnp.sum)(x)) == 10  # No collective is left waiting.

    ROWS = NamedSharding(mesh, P("d"))
    case("changed", guarded, change, x)
    case("evicted", guarded, evict, x, maxsize=1)
    case("eager", eager, change, x)
    case("hidden", hidden, change, np.arange(1, 5, dtype="f4"))
    case("gradient", guarded, change, x, outer=lambda f: lambda x: jax.grad(f)(x).sum())
    case("together", guarded, lambda f: change(f, (0, 1)), x)
    case("ignored", guarded, change, x, ignore="SETTINGS")
    case("no collective", by_a_replicated_array, change, x, one)
    with jax.set_mesh(mesh):
        case("other guesses", guarded, lambda f: [f(minus), rank and f(np.ones(1, "f4"))], x)
    if rank == 0:
        assert float(specjit.specialize(guarded)(one)) == 1
    print(json.dumps(report))
"""


def test_a_rank_that_traces_a_guard_alone_goes_on_or_stops_them_all(project):
    project.write("main.py", PRELUDE + OUT_OF_STEP)
    first, second = job(project)
    for name in "together", "ignored", "no collective", "other guesses":
        assert first.pop(name) == second.pop(name) == [10, 10], name
    assert "rank 0 runs it eagerly while rank 1 is tracing it" in first["eager"]
    for message in *first.values(), *second.values():
        assert "while rank 1 is tracing it" in message and "raise `maxsize`" in message
    assert "SETTINGS['verbose']" in second["changed"] and "evicted" in second["evicted"]


BUCKETS = """
    def centre(x, n=None):
        return x - jnp.mean(x, 0, where=(jnp.arange(len(x)) < n)[:, None])

    bucket = specjit.Bucket({"x": 0}, length="n", out_axes=0)
    f = specjit.specialize(centre, persist=True, buckets=bucket)
    if rank == 0:  # A check on one rank does not stand for the job's.
        f(np.arange(12, dtype="f4").reshape(6, 2))
    explicit = Mesh(np.array(jax.devices()), "d", axis_types=(AxisType.Explicit,))
    for length, spec, on in (
        (6, ("d",), mesh), (10, ("d",), mesh), (5, (None, "d"), mesh), (6, ("d",), explicit)
    ):
        values = np.random.default_rng(0).normal(size=(length, 2)).astype("f4")
        result = process_allgather(f(spread(values, *spec, mesh=on)), tiled=True)
        np.testing.assert_allclose(result, values - values.mean(0), atol=1e-6)
    leaky = specjit.specialize(lambda x: x - x.mean(), buckets=specjit.Bucket({"x": 0}, out_axes=0))
    try:
        leaky(spread(np.arange(6, dtype="f4")))
    except specjit.SpecjitError as error:
        print(json.dumps(str(error)))
"""


def test_buckets_take_global_arrays(project):
    project.write("main.py", PRELUDE + BUCKETS)
    assert all("Padding leaks" in message for message in job(project))


def test_specjit_run_lets_the_program_start_its_job(project):
    plain = """
    print(float(jax.jit(lambda x: x.sum())(spread(np.ones(4, "f4")))))
    """
    project.write("main.py", PRELUDE + plain)
    assert job(project, "-m", "specjit", "run") == [4, 4] and "specjit: " in project.errors
