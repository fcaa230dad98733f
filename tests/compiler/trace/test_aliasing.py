"""Containers keep their order and their aliasing, on the way in and out."""

import jax
import jax.numpy as jnp
import pytest
from support import assert_same, compiles
from twins import Twins

import specjit
from specjit import specialize

OBJECTS = """
D, E, TURNED = {"w": X, "b": -X}, {"w": X * 2, "b": X}, {"b": X * 3, "w": X}
L, K, Y = [X, 1], [-X, 2], X + 0
"""


def twins_of(parameters, body, **options):
    return Twins(f"{OBJECTS}def program({parameters}):\n    {body}", **options)


@pytest.mark.parametrize(
    ("parameters", "body", "calls"),
    [
        ("d", "return jnp.concatenate(list(d.values()))", ["D", "TURNED", "E"]),
        ("d", "return list(d[0]['p'])", ["[{'p': D}]", "[{'p': TURNED}]"]),
        ("d", "return {name: x * 2 for name, x in d.items()}", ["D", "TURNED"]),
        ("**parts", "return jnp.concatenate([*parts.values()])", ["z=X, a=-X", "a=-X, z=X"]),
        (
            "d",
            "return [*d], d['c']",
            [f"collections.defaultdict(int, {d})" for d in ("D", "TURNED")],
        ),
        ("x", "return {'loss': x, 'acc': {2: x, 1: -x}}", ["X"]),
        ("d", "d['w'] = d.pop('w')", ["dict(D)", "dict(TURNED)"]),
    ],
)
def test_a_dict_keeps_its_order(parameters, body, calls):
    assert twins_of(parameters, body, fallback=False).calls(*calls * 3) <= 2


@pytest.mark.parametrize("order", [1, -1], ids=["shared first", "shared last"])
@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ("return a * 2 if a is b else a + b * 10", ["X, X", "X, Y"]),
        ("return X * (a is b)", ["D, D", "D, dict(D)"]),
        ("return X * (a['w'] is b[0])", ["D, L", "E, L"]),
        ("return X * (id(a) == id(b))", ["X, X", "X, Y"]),
        ("a['w'] = a['w'] + 1; return b['w']", ["D, D", "D, E"]),
        ("a[1] += 1; b[1] *= 2; return X * a[1]", ["L, L", "L, K"]),
        ("a[0]['w'] += b; return a[1]['w']", ["[D, D], X", "[D, E], X"]),
        ("a.append(1.0); return len(b)", ["*[[]] * 2", "[], []"]),
    ],
)
def test_one_object_is_told_from_two(body, calls, order):
    assert twins_of("a, b", body, fallback=False).calls(*calls[::order] * 2) <= 3


def test_aliasing_that_nothing_can_tell_costs_no_compile():
    twins = twins_of("a, b, x, y", "return a['w'] + b['b'] + x * y", fallback=False)
    assert twins.calls("D, D, X, X", "D, E, X, Y", "E, E, Y, X") == 1


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning")
@pytest.mark.parametrize(
    ("body", "held", "other"),
    [
        ("a['w'] = a['w'] + 1; return D['w'] * 2", "D", "E"),
        ("D['w'] = D['w'] + 1; return a['w'] * 2", "D", "E"),
        ("L[0] = L[0] + 1; return a[0] * 2", "L", "K"),
        ("return X * (a is D)", "D", "E"),
        ("return X * (a is Y)", "Y", "X"),
    ],
)
def test_an_argument_may_be_a_global_too(body, held, other):
    twins = twins_of("a", body)
    for arguments in other, other, held, held, other:
        twins.call(arguments)


@pytest.mark.parametrize(
    "body",
    [
        "return d",
        "d['w'] = d['w'] * 2; return d, [d]",
        "return E, d['w'] + E['w']",
        "new = [d['w']]; return new, {'again': new}",
        "new = {'z': d['w'] + 1, 'a': 'text'}; K[0] = new; return new",
        "K[0] = d; return d['w']",
        "return [], {'empty': {}}",
    ],
)
def test_a_result_is_the_object_that_the_plain_call_gives(body):
    twins = twins_of("d", body, fallback=False)
    twins.run("OTHER = dict(E)")
    assert twins.calls(*["D", "OTHER"] * 3) <= 2


def test_each_call_gives_new_containers():
    f = specialize(lambda x: {"rows": [x], "names": []}, fallback=False)
    for _ in range(4):
        result = f(jnp.ones(2))
        assert result["names"] == [] and len(result["rows"]) == 1
        result["names"].append(1), result["rows"].append(1)


def test_an_array_that_is_written_twice_is_one_array():
    def tie(params):
        params["in"] = params["out"] = params["in"] * 2

    f, params = specialize(tie, fallback=False), {"in": jnp.ones(2), "out": jnp.ones(2)}
    for _ in range(3):
        f(params)
        assert params["in"] is params["out"]


@pytest.mark.parametrize(
    "way",
    [
        lambda f, a, b: jax.grad(lambda x: f(a, b, x).sum())(jnp.ones(3)),
        lambda f, a, b: jax.vmap(lambda x: f(a, b, x))(jnp.ones((2, 3))),
        lambda f, a, b: jax.jit(lambda x: f(a, b, x))(jnp.ones(3)),
    ],
    ids=["grad", "vmap", "jit"],
)
def test_order_and_identity_hold_under_a_transformation(way):
    twins = twins_of("a, b, x", "return x * next(iter(a.values())) + x * (a is b)", fallback=False)
    for arguments in "D, E", "TURNED, E", "D, D":
        twins.call(arguments, way)


def test_order_holds_with_a_dynamic_length():
    body = "return {name: x * 2 for name, x in d.items()}, next(iter(d.values())).mean()"
    twins = twins_of("d", body, dynamic={"d": 0}, fallback=False)
    pairs = (f"z=jnp.ones({n}), a=jnp.zeros({n})" for n in (5, 7))
    assert (
        twins.calls(*(f"dict({pair})" for pair in pairs), "dict(a=jnp.zeros(6), z=jnp.ones(6))")
        <= 2
    )


def test_a_stored_program_is_for_its_own_order_and_aliasing():
    body = "a['w'] = a['w'] + 1; return jnp.concatenate([*b.values()])"
    twins = twins_of("a, b", body, persist=True, fallback=False)
    for arguments in ["D, E", "D, D", "D, TURNED"] * 2:
        twins.f = specialize(twins.ours["program"], persist=True, fallback=False)
        count = twins.calls(arguments)
    assert (count, specjit.stats(twins.f).disk_hits) == (0, 1)


def test_without_auto_dicts_are_sorted_copies():
    function = lambda a, b: (jnp.concatenate([*a.values()]), a is b, {"z": 1, "a": 2})
    f, d = specialize(function, auto=False), {"w": jnp.ones(2), "b": jnp.zeros(2)}
    assert_same(result := f(d, d), expected := jax.jit(function)(d, d))
    assert (list(result[2]), compiles(f)) == (list(expected[2]), 1)
