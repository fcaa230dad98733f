"""Traces that go through type checkers and config objects are loaded, and follow every edit."""

import pytest

RUN = "-m", "specjit", "run"

MAIN = """
    import json, os
    import chex, jax, ml_collections, omegaconf, pydantic, numpy as np
    from absl import flags
    from beartype import beartype
    from jaxtyping import Array, Float, jaxtyped
    from plum import dispatch

    K = float(os.environ["K"])

    @jaxtyped(typechecker=beartype)
    def checked(x: Float[Array, "n"], k=K) -> Float[Array, "n"]:
        return x * k

    @dispatch
    def chosen(x: object):
        return x * 2

    if K != 2:
        @dispatch
        def chosen(x: jax.Array):
            return x * K

    @chex.dataclass(frozen=True)
    class Result:
        value: chex.Array
        other: chex.Array

    class Model(pydantic.BaseModel):
        k: float

    flags.DEFINE_float("k", 0, "")
    flags.FLAGS(["main", f"--k={K}"])
    model, ml = Model(k=K), ml_collections.ConfigDict({"inner": {"k": K}})
    omega = omegaconf.OmegaConf.create({"inner": {"k": K, "same": "${inner.k}"}})
    functions = [
        lambda x: checked(x),
        lambda x: chosen(x),
        lambda x: Result(value=x * K, other=x),
        lambda x: x * model.k,
        lambda x: x * ml.inner.k,
        lambda x: x * omega.inner.k,
        lambda x: x * omega.inner.same,
        lambda x: x * flags.FLAGS.k,
    ]
    traces = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, fun_name="", **__: traces.append(fun_name == "<lambda>")
    )
    x = np.ones(1, "float32")
    results = [jax.tree.leaves(jax.jit(each)(x))[-1].item() for each in functions]
    print(json.dumps([results, any(traces)]))
"""


@pytest.mark.libraries
def test_type_checkers_and_configs(project):
    project.write("main.py", MAIN)
    for k, is_traced in (2, True), (2, False), (3, True), (2, False):
        assert project.run(*RUN, "main.py", K=str(k)) == [[k] * 8, is_traced], project.errors
    project.edit("main.py", 'x: Float[Array, "n"]', 'x: Float[Array, "n m"]')
    assert project.output(*RUN, "main.py", K="2")[0] and "TypeCheckError" in project.errors


def test_each_of_several_solves_is_loaded_by_the_second_run(project):
    project.write(
        "main.py",
        """
        import diffrax, jax.numpy as jnp
        term, at = diffrax.ODETerm(lambda t, y, args: -y), diffrax.SaveAt
        for saveat in at(t1=True), at(t0=True), at(ts=[0.5]):
            y = jnp.ones(1)
            print(diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y, saveat=saveat).ys)
        """,
    )
    assert project.output(*RUN, "main.py") == project.output(*RUN, "main.py")
    assert "0.00 s lowering" in project.errors and "not loaded" not in project.errors


def test_a_step_with_a_cosine_schedule_is_loaded_and_names_the_field_that_changed(project):
    project.write(
        "main.py",
        """
        import dataclasses, sys, jax, optax
        Config = dataclasses.make_dataclass("Config", ["decay"], frozen=True)
        rate = optax.cosine_decay_schedule(0.1, 50)
        step = jax.jit(lambda count, config: rate(count) * config.decay, static_argnums=1)
        print(step(3, Config(0.5)), step(3, Config(0.25)))
        if specjit := sys.modules.get("specjit"):
            print(specjit.explain(), file=sys.stderr)
        """,
    )
    expected = project.output("main.py")
    assert project.output(*RUN, "main.py") == project.output(*RUN, "main.py") == expected
    assert "0.00 s lowering" in project.errors and "not loaded" not in project.errors
    assert "config.decay: 0.5 -> 0.25" in project.errors
