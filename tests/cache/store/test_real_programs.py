"""Real programs are stored, and come back bit-identical in a process that traces nothing."""

import re
import socket

import pytest
from support import Project

pytestmark = pytest.mark.libraries

MAIN = """
    import hashlib, json, sys, warnings
    import diffrax, equinox as eqx, flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
    from flax import nnx
    from flax.training.train_state import TrainState
    import specjit

    warnings.simplefilter("error", specjit.CacheWarning)
    key, x = jax.random.key(0), np.linspace(1, 2, 16, dtype="float32").reshape(4, 4) + np.eye(4)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.relu(nn.Dense(4)(x)))

    def linen(state, x):
        grads = jax.grad(lambda p: state.apply_fn(p, x).sum())(state.params)
        return state.apply_gradients(grads=grads)

    def nnx_split(graph, state, x):
        model = nnx.merge(graph, state, copy=True)
        return model(x), nnx.state(model)

    def nnx_in_place(model, x):
        return model(x)

    def equinox(model, x):
        grads = eqx.filter_grad(lambda m: jax.vmap(m)(x).sum())(model)
        return eqx.apply_updates(model, grads)

    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        control = diffrax.PIDController(1e-3, 1e-6)
        return diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1, 0.1, 1.0, stepsize_controller=control, max_steps=32
        )

    LOG = []
    def callback(x):
        jax.debug.callback(lambda v: LOG.append(float(v)), x.sum())
        return jax.pure_callback(lambda v: np.sin(v), x, x)

    def paths(x, n):
        return x[:n] if x.sum() > 0 else -x

    def nnx_model():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def train_state():
        tx = optax.adamw(optax.warmup_cosine_decay_schedule(0.1, 1.0, 2, 10))
        return TrainState.create(apply_fn=Net().apply, params=Net().init(key, x), tx=tx)

    backwards = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], ("d",)), jax.P("d"))
    rows = specjit.Bucket({"x": 0}, out_axes=0)
    CASES = {
        "linalg": (lambda x: jnp.linalg.solve(x, x.T), lambda: [x], jax.jit, {}),
        "sort": (lambda x: jnp.sort(-x), lambda: [x], jax.jit, {}),
        "random": (lambda key: jax.random.split(key), lambda: [key], jax.jit, {}),
        "donation": (lambda x: x + 1, lambda: [jnp.array(x)], jax.jit, {"donate_argnums": 0}),
        "sharded": (lambda x: x - x.mean(0), lambda: [jax.device_put(x, backwards)], jax.jit, {}),
        "linen": (linen, lambda: [train_state(), x], jax.jit, {}),
        "nnx_split": (nnx_split, lambda: [*nnx.split(nnx_model()), x], jax.jit, {}),
        "nnx_in_place": (nnx_in_place, lambda: [nnx_model(), x], nnx.jit, {}),
        "equinox": (equinox, lambda: [eqx.nn.MLP(4, 1, 4, 1, key=key), x], eqx.filter_jit, {}),
        "diffrax": (solve, lambda: [jnp.float32(1)], jax.jit, {}),
        "callback": (callback, lambda: [x], jax.jit, {}),
        "paths": (paths, lambda: [jnp.array(x), 2], lambda f: f, {}),
        "buckets": (lambda x: x * 2, lambda: [jnp.array(x[:3])], jax.jit, {"buckets": rows}),
    }

    def bits(tree):
        arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array | np.ndarray)]
        arrays = [a if isinstance(a.dtype, np.dtype) else jax.random.key_data(a) for a in arrays]
        return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in arrays)).hexdigest()

    report, functions, warm = {}, {}, sys.argv[1] == "warm"
    for name, (plain, make, peer, options) in CASES.items():
        f, arguments = specjit.specialize(plain, persist=True, **options), make()
        if not warm and name in ("sort", "linalg"):
            jax.jit(plain)(*make())  # Puts it in JAX's own persistent cache first.
        with jax.no_tracing(warm):
            result = f(*arguments)
        functions[name], stats = f, specjit.stats(f)
        report[name] = {"bits": bits(result), "loaded": stats.disk_hits, "compiles": stats.compiles}
        if name in ("linen", "equinox"):
            for _ in range(3):
                result = f(result, x)
            assert specjit.stats(f).compiles == report[name]["compiles"], specjit.explain(f)
            # A TrainState's step is a Python int at first, and then an array.
            assert specjit.stats(f).size == (2 if name == "linen" else 1)
        if not warm:
            report[name]["peer"] = bits(peer(plain)(*make()))

    jax.effects_barrier()
    functions["donation"](donated := jnp.array(x))
    try:
        jax.block_until_ready(functions["diffrax"](jnp.float32(1e6)))
    except Exception as error:
        report["error"] = str(error)
    report["others"] = {
        "log": LOG[:1],
        "donated": donated.is_deleted(),
        "grad": bits(jax.grad(lambda x: functions["sort"](x)[0, 0])(x)),
        "vmap": bits(jax.vmap(functions["sort"])(x)),
        "paths": [bits(functions["paths"](jnp.array(v), n)) for v, n in ((-x, 2), (x, 3), (x, 2))],
    }
    report["paths"]["in_all"] = specjit.stats(functions["paths"]).compiles
    print(json.dumps(report))
"""
NAMES = re.findall(r'^ {8}"(\w+)": \(', MAIN, re.MULTILINE)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = tmp_path_factory.mktemp("real")
    project = Project(base / "project", base / "cache")
    project.write("main.py", MAIN)
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(base / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return project.run("main.py", "cold", **jax_cache), project.run("main.py", "warm")


@pytest.mark.parametrize("name", NAMES)
def test_it_is_loaded_and_bit_identical(runs, name):
    cold, warm = (run[name] for run in runs)
    assert (cold["loaded"], warm["loaded"], warm["compiles"]) == (0, 1, 0)
    assert warm["bits"] == cold["bits"] == cold["peer"]


def test_loaded_programs_behave_as_compiled_ones(runs):
    cold, warm = runs
    assert "maximum number of solver steps" in warm["error"]
    assert warm["others"] == cold["others"]
    assert warm["others"]["log"] == [pytest.approx(28)] and warm["others"]["donated"]
    assert (cold["paths"]["in_all"], warm["paths"]["in_all"]) == (3, 0)


@pytest.mark.cpu
def test_a_distributed_job(project):
    project.write(
        "main.py",
        """
        import sys, warnings, jax, numpy as np, specjit
        warnings.simplefilter("error", specjit.CacheWarning)
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
        x = jax.make_array_from_process_local_data(split, np.full(2, rank + 1.0, "float32"))
        f = specjit.specialize(lambda x: x.sum(), persist=True)
        print([float(f(x)), specjit.stats(f).disk_hits])
        """,
    )
    for loaded in 0, 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        ranks = [project.start("main.py", address, rank, XLA_FLAGS="") for rank in (0, 1)]
        assert list(map(project.finish, ranks)) == [[6, loaded]] * 2
