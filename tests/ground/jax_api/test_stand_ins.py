"""What stand-ins, ordered dicts, computed inputs and 64-bit floats assume of JAX's internals."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from specjit._compiler.control_flow import doubles
from specjit._ground.jax_api import context, jaxprs, stand_ins, trees

X = jnp.arange(3.0)


class Wrapper(stand_ins.StandIn):
    __slots__ = ("askers", "tracer")

    def __init__(self, tracer):
        self.tracer, self.askers = tracer, []
        self._trace, self._line_info = context.current_trace(), None

    @property
    def aval(self):
        return self.tracer.aval

    def as_array(self):
        return self.tracer

    def is_array_to(self, asker):
        self.askers.append(asker.f_code.co_name)
        return asker.f_code.co_filename != __file__


@pytest.mark.parametrize(
    "use",
    [
        lax.sin,
        lambda x: jnp.add(x, 1),
        lambda x: jax.jit(lambda y: y * 2)(x),
        lambda x: lax.cond(True, lambda: x * 2, lambda: x * 3),
        lambda x: lax.scan(lambda total, y: (total + y, y), 0.0, x),
        lambda x: jax.grad(lambda y: (y * x).sum())(X),
        lambda x: jax.vmap(lambda y: y * x)(X),
    ],
)
def test_a_primitive_takes_the_array_for_a_stand_in(use):
    ours, theirs = jax.make_jaxpr(lambda x: use(Wrapper(x)))(X), jax.make_jaxpr(use)(X)
    assert str(ours) == str(theirs)


def test_a_stand_in_is_asked_whether_it_is_an_array():
    def function(x):
        assert not isinstance(wrapper := Wrapper(x), jax.Array)
        assert wrapper.askers == ["function"]
        assert stand_ins.as_array(wrapper) is stand_ins.as_array(x) is x

    jax.make_jaxpr(function)(X)


@pytest.mark.parametrize("multiply", [lax.mul, jnp.multiply, lambda x, mask: x * mask])
def test_a_numpy_operand_is_copied_when_it_meets_a_primitive(multiply):
    def function(x):
        mask, results = np.zeros(3, np.float32), []
        with stand_ins.meeting_jax():
            for i in range(3):
                mask[i] = 1
                results.append(multiply(x, mask))
        return jnp.stack(results)

    assert jax.jit(function)(jnp.ones(3)).tolist() == np.tri(3).tolist()


@pytest.mark.parametrize(
    "shortcut",
    [
        jnp.array,
        jnp.asarray,
        jnp.ravel,
        jnp.squeeze,
        jnp.transpose,
        lambda x: jnp.broadcast_to(x, (3,)),
        lambda x: jnp.concatenate([x]),
        lambda x: jnp.split(x, 1)[0],
        lambda x: jnp.astype(x, "float32"),
        lambda x: lax.reshape(x, (3,)),
    ],
)
def test_an_operation_with_nothing_to_do_gives_no_stand_in_back(shortcut):
    def function(x):
        with stand_ins.meeting_jax():
            assert not stand_ins.is_stand_in(shortcut(Wrapper(x)))

    jax.make_jaxpr(function)(X)


def nested():
    inner = collections.defaultdict(list, y=1, x=2)
    return {"z": [inner, None], "a": collections.OrderedDict(q=3, p={"k": 4, "j": 5})}


def test_a_structure_can_make_dicts_that_are_not_sorted():
    leaves, tree = trees.flatten_in_order(nested(), lambda node: False)
    assert leaves == [1, 2, 3, 4, 5]
    assert repr(tree.unflatten(leaves)) == repr(nested())
    assert trees.flatten_in_order(nested(), lambda node: type(node) is list)[0][1:] == [3, 4, 5]


def test_a_rebuilt_tree_is_sorted_and_can_be_put_in_order():
    copy = jax.tree.map(lambda leaf: leaf, nested())
    assert (list(copy), list(copy["z"][0])) == (["a", "z"], ["x", "y"])
    assert repr(trees.put_in_order(copy, nested())) == repr(nested())


@pytest.mark.parametrize(
    "register",
    [
        jax.tree_util.register_dataclass,
        jax.tree_util.register_static,
        lambda cls: jax.tree_util.register_pytree_node(cls, lambda it: ((), None), cls),
    ],
)
def test_registering_a_class_raises_the_count(register):
    before = trees.count_node_types()
    assert trees.count_node_types() == before
    register(dataclasses.make_dataclass("Node", []))
    assert trees.count_node_types() > before


def test_the_result_of_an_equation_with_no_operand_can_become_an_input():
    given = Primitive("given")
    given.def_abstract_eval(lambda: jax.typeof(X))

    def function(x):
        first, second = given.bind(), given.bind()  # JAX neither merges nor folds them.
        return x + first - second * 2, first, second

    jaxpr = jaxprs.last_outputs_as_inputs(jax.make_jaxpr(function)(X), 2)
    (result,) = jaxprs.evaluate(jaxpr, [X * 100, X * 10, X], jaxprs.bind)
    assert result.tolist() == (X * 81).tolist()


@pytest.mark.parametrize(
    ("name", "left", "right", "expected"),
    [("add", 1.7e9, 0.25, 1.7e9 + 0.25), ("mul", 1e100, 0.1, 1e100 * 0.1), ("truediv", 3, 10, 0.3)],
)
def test_a_jit_can_compute_on_64_bits_inside_a_program_of_32(name, left, right, expected):
    def step(_, bits):
        return doubles._apply(name, bits, doubles.bits_of(right))

    bits = jax.jit(lambda bits: lax.fori_loop(0, 1, step, bits))(doubles.bits_of(left))
    assert np.asarray(bits).view(np.float64).tolist() == [expected]


def test_xla_does_not_fuse_a_product_of_64_bits_with_a_sum():
    def error(a, b, c):
        return doubles._apply("sub", doubles._apply("mul", a, b), c)

    bits = jax.jit(error)(*map(doubles.bits_of, (0.1, 10.0, 1.0)))
    assert np.asarray(bits).view(np.float64).tolist() == [0.1 * 10.0 - 1.0]


def test_64_bits_pass_through_transformations():
    def function(x):
        tiny = doubles._apply("sub", doubles._apply("add", doubles.bits_of(1e9), x), big)
        return x * doubles._narrowed(tiny, np.dtype("float32"))

    big = doubles.bits_of(1e9)
    assert jax.jit(jax.vmap(jax.grad(function)))(X).tolist() == X.tolist()
