"""Names a converted loop in the error for its reverse derivative, which an outer `jit` hid."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from specjit._compiler.rewrite.syntax import Site
from specjit._ground.errors import SpecjitError

# The identity, on tangents alone. Transposition goes backwards, so it comes here before the loop.
_tangent = core.Primitive("loop_tangent")
_tangent.def_impl(lambda tangent, place: tangent)
_tangent.def_abstract_eval(lambda tangent, place: tangent)
mlir.register_lowering(_tangent, lambda context, tangent, place: [tangent])
batching.defvectorized(_tangent)


def _transpose(cotangent: Any, tangent: Any, place: str) -> Any:
    raise SpecjitError(
        f"The loop at {place} runs as a lax.while_loop, which has no reverse derivative. "
        "Take the gradient outside any jit or vmap, where the loop is unrolled, "
        "or give the loop a fixed number of trips, or a jax.custom_vjp."
    )


ad.deflinear2(_tangent, _transpose)


def naming(site: Site, results: Sequence[Any]) -> list[Any]:
    @jax.custom_jvp
    def identity(result: Any) -> Any:
        return result

    identity.defjvps(lambda tangent, *_: _tangent.bind(tangent, place=f"{site.file}:{site.line}"))
    return [identity(each) if jnp.issubdtype(each.dtype, jnp.inexact) else each for each in results]
