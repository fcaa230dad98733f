"""The order of a set is a fact on disk, unless the trace surely does not see it."""

import pytest

from specjit._ground.facts.sites import Order, order_in


@pytest.mark.parametrize(
    ("body", "order"),
    [
        ("return k in {'a', 'b'}", Order.HIDDEN),
        ("return sorted(set(k))", Order.HIDDEN),
        ("return len(set(k) | {'a'})", Order.HIDDEN),
        ("return isinstance(k, (set, frozenset))", Order.HIDDEN),
        ("return list(set(range(3)) - set(k))", Order.HIDDEN),
        ("s = set(); s.add(k); return k in s", Order.HIDDEN),
        ("return g(set(k))", Order.UNKNOWN),
        ("return sorted(set(k), key=len)", Order.UNKNOWN),
        ("return set(k).pop()", Order.UNKNOWN),
        ("return [n for n in {'a', 'b', 'c'}]", Order.SHOWN),
        ("return [*{k, 'a'}]", Order.SHOWN),
        ("s = set(k); t = s - {'a'}; return list(t)", Order.SHOWN),
        ("return tuple(k.keys() & g.keys())", Order.SHOWN),
    ],
)
def test_what_code_does_with_the_sets_that_it_makes(body, order):
    exec(f"def f(k, g): {body}", names := {})
    assert order_in(names["f"].__code__) is order


MAIN = """
    import json, types, jax.numpy as jnp, specjit, installed
    NAMES = {"a", "bb", "ccc", "dddd", "eeeee"}
    config = types.SimpleNamespace(groups={"all": NAMES})
    def lengths(names): return jnp.array([len(name) for name in names])
    CASES = {
        "global": lambda x: x * lengths(NAMES),
        "inside": lambda x: x * lengths(config.groups["all"]),
        "made": lambda x: x * lengths(set("a bb ccc dddd eeeee".split())),
        "library's": lambda x: x * lengths(installed.names()),
        "made by a library": lambda x: x * lengths(installed.unique("a bb ccc dddd".split())),
        "a library's dict": lambda x: x * installed.length("bb"),
        "member": lambda x: x * ("a" in NAMES) * len(NAMES),
        "sorted": lambda x: x * lengths(sorted(NAMES)),
    }
    report = {}
    for name, plain in CASES.items():
        f = specjit.specialize(plain, persist=True)
        assert f(1).tolist() == jnp.asarray(plain(1)).tolist(), name
        report[name] = specjit.explain(f)
    print(json.dumps(report))
"""
LIBRARY = """
    _NAMES = frozenset({"a", "bb", "ccc", "dddd", "eeeee"})
    def names(): return list(_NAMES)
    _LENGTHS = {name: len(name) for name in _NAMES}
    def length(name): return _LENGTHS[name]
    def unique(names): return list(set(names))
"""


def test_another_hash_seed(project):
    project.write("main.py", MAIN), project.write("site-packages/installed.py", LIBRARY)
    path = str(project.directory / "site-packages")
    _, same, other = (project.run(PYTHONPATH=path, PYTHONHASHSEED=seed) for seed in "112")
    assert all("loaded from the store" in why for why in same.values())
    assert [name for name in other if "loaded from the store" in other[name]] == [
        "a library's dict",
        "member",
        "sorted",
    ]
    assert "the order of sets" in other["global"]
