"""Each rule against the unpadded primitive, with poison in the padding."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, primitives
from padded import ODD_VALUES, Padded
from rule_cases import (
    CASES,
    DIFFERENTIABLE,
    ONLY_FINITE,
    REFUSED,
    REFUSED_UNDER_A_DERIVATIVE,
    fold_in_each,
    pool,
    with_gradient,
)

from specjit._compiler.shapes.layouts import SELECT
from specjit._compiler.shapes.lengths import NoRuleError
from specjit._compiler.shapes.rules.elementwise import ELEMENTWISE
from specjit._compiler.shapes.table import RULES

pytestmark = pytest.mark.slow

PUBLIC = {
    value.name: value
    for module in (primitives, lax, lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
CALLS = "jit closed_call eval_jaxpr call_hi_primitive custom_vmap_call"
WITHOUT_RULES = """
    after_all all_gather all_to_all approx_top_k axis_index call cholesky_update create_token
    custom_lin dce_sink empty2 get hessenberg householder_product ormqr polynomial
    ppermute ragged_all_to_all random_gamma rng_bit_generator rng_uniform schur
    select_and_scatter stage swap symmetric_product threefry2x32 tridiagonal tridiagonal_solve
"""
INSIDE = ["convolutions", "pools", "scans", "remat", "reshapes", "sorts"]
QUICK = {"broadcasting", "reductions", "softmax", "dots", "scans", "custom_vjp"}
SLOW_TO_COMPILE = {
    "iterations",
    "linalg",
    "random",
    "pools",
    "products",
    "narrow floats",
    "pools past the end",
    "a kernel's gradient",
}


def quick_or_slow(names, quick=QUICK):
    return [
        name if name in quick else pytest.param(name, marks=pytest.mark.libraries) for name in names
    ]


def odd_values(name):
    return [] if name in ONLY_FINITE else ODD_VALUES


@functools.cache
def case(name):
    specs, function = CASES[name]
    return Padded(function, specs)


@functools.cache
def gradient_case(name):
    specs, function = CASES[name]
    return Padded(with_gradient(function), specs)


@functools.cache
def elementwise_case():
    unusual = {
        "convert_element_type": lambda x, i: x.astype(np.int8),
        "copy": lambda x, i: jnp.copy(x),
        "conj": lambda x, i: lax.conj(x * 1j),
        "imag": lambda x, i: lax.imag(x * 1j),
        "real": lambda x, i: lax.real(x * 1j),
        "integer_pow": lambda x, i: x**3,
        "polygamma": lambda x, i: lax.polygamma(1.0, x),
        "reduce_precision": lambda x, i: lax.reduce_precision(x, 4, 4),
        "select_n": lambda x, i: lax.select_n(i % 2, x, -x),
    }
    on_ints = "and clz mulhi not or population_count shift xor".split()  # noqa: SIM905
    unary = {"clz", "not", "population_count"}

    def apply(name, x, i):
        if name in unusual:
            return unusual[name](x, i)
        if name.startswith(tuple(on_ints)):
            return PUBLIC[name].bind(*[i, i // 2][: 1 if name in unary else 2])
        if not hasattr(lax, name):
            return PUBLIC[name].bind(x, -x)
        parameters = inspect.signature(function := getattr(lax, name)).parameters.values()
        count = sum(parameter.default is parameter.empty for parameter in parameters)
        return function(*[x, x * x, x + 1][:count])

    names = [name for name in ELEMENTWISE.split() if name in PUBLIC or hasattr(lax, name)]
    return Padded(lambda x, i: [apply(name, x, i) for name in names], "n i:n")


@pytest.mark.parametrize("name", quick_or_slow(CASES, CASES.keys() - SLOW_TO_COMPILE))
def test_a_rule_keeps_the_padding_out(name):
    case(name).check(odd_values=odd_values(name))


def test_elementwise_primitives_keep_entries_apart():
    elementwise_case().check()


@pytest.mark.parametrize("name", quick_or_slow([*DIFFERENTIABLE, "custom_vjp"]))
def test_a_rule_keeps_the_padding_out_of_an_outer_derivative(name):
    case(name).check_derivatives(odd_values=odd_values(name))


@pytest.mark.parametrize("name", quick_or_slow(INSIDE))
def test_derivatives_inside_the_trace(name):
    # An infinite cotangent meets the zeros that dilate it, which a backend may or may not skip.
    gradient_case(name).check(odd_values=[] if name == "convolutions" else ODD_VALUES)


@pytest.mark.parametrize(
    "name",
    quick_or_slow(["reductions", "softmax", "products", "rev", "quantiles", "scans", "reshapes"]),
)
def test_a_length_of_one(name):
    specs, function = CASES[name]
    Padded(function, specs, least=1).check([{"n": 1, "m": 1}])


def test_every_rule_is_tested():
    cases = [*map(case, CASES), gradient_case("pools"), elementwise_case()]
    met = set().union(*(each.primitives() for each in cases))
    # These take a mask, an argument or a mesh, and so are tested through `specialize`.
    assert (RULES.keys() & PUBLIC.keys()) - met <= {SELECT, "empty", "reshard"}


def test_jaxs_primitives_without_a_rule_are_known():
    """A new one needs a rule, or a place in this list."""
    assert PUBLIC.keys() - RULES.keys() - {*CALLS.split()} == {*WITHOUT_RULES.split()} & {*PUBLIC}


@pytest.mark.parametrize(("primitive", "function"), REFUSED)
def test_what_has_no_rule_is_named_with_its_line(primitive, function):
    with pytest.raises(NoRuleError) as caught:
        Padded(function, "n,3").check()
    file, line = caught.value.place
    assert (caught.value.primitive, file) == (primitive, function.__code__.co_filename)
    lines = [function.__code__.co_firstlineno]
    lines += [line for helper in (pool, fold_in_each) for *_, line in helper.__code__.co_lines()]
    assert line in lines


@pytest.mark.parametrize(("primitive", "function"), REFUSED_UNDER_A_DERIVATIVE)
def test_a_rule_whose_derivative_would_be_wrong_refuses(primitive, function):
    with pytest.raises(NoRuleError, match=f"`{primitive}` .*under a transformation"):
        Padded(function, "n,3").check_derivatives()


def test_a_callback_on_a_reduction_runs_once_for_each_true_row():
    seen = []

    def function(x):
        return lax.map(lambda row: jax.debug.callback(seen.append, row.sum()), x)

    padded = Padded(function, "n,m")
    for differentiable in False, True:
        padded.run({"n": 5, "m": 4}, jnp.ones((12, 9)), differentiable=differentiable)
    jax.effects_barrier()
    assert seen == [4] * 10
