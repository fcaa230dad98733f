"""`specialize` and `generated`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from specjit._cache.api import settings
from specjit._cache.api.specialized import Specialized
from specjit._cache.padding.bucket import Bucket
from specjit._ground import origins
from specjit._ground.errors import OptionError

P = ParamSpec("P")
R = TypeVar("R")

Static = str | int | Iterable[str | int]
Buckets = Bucket | Sequence[Bucket] | None
Dynamic = bool | Mapping[str, int | tuple[int, ...]]


class Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Specialized[P, R]: ...


def _decorate(function: object, generated: bool, options: dict[str, Any]) -> Any:
    settings.reject_unknown(options, (*settings.OWN_OPTIONS, *settings.JIT_OPTIONS))
    options = options | {"generated": generated}
    if function is None:  # A bad option is reported at once, and an iterator is read only once.
        options = settings.parse(options).keywords
    origins.adopt_package(sys._getframe(2).f_globals.get("__name__", ""))

    def decorator(function: object) -> Specialized[..., Any]:
        if not callable(function):
            raise OptionError(
                f"Expected a function, not {function!r}. Options go by keyword, as in "
                'specialize(static="n"), and @classmethod or @property goes above the decorator.'
            )
        return Specialized(function, options)

    return decorator if function is None else decorator(function)


@overload
def specialize(
    fn: Callable[P, R],
    *,
    static: Static = (),
    maxsize: int | None = 128,
    auto: bool = True,
    fallback: bool = True,
    persist: bool = False,
    buckets: Buckets = None,
    dynamic: Dynamic = False,
    ignore: str | Iterable[str] = (),
    **jit_options: Any,
) -> Specialized[P, R]: ...
@overload
def specialize(
    fn: None = None,
    *,
    static: Static = (),
    maxsize: int | None = 128,
    auto: bool = True,
    fallback: bool = True,
    persist: bool = False,
    buckets: Buckets = None,
    dynamic: Dynamic = False,
    ignore: str | Iterable[str] = (),
    **jit_options: Any,
) -> Decorator: ...
def specialize(
    fn: object = None,
    *,
    static: Static = (),
    maxsize: int | None = 128,
    auto: bool = True,
    fallback: bool = True,
    persist: bool = False,
    buckets: Buckets = None,
    dynamic: Dynamic = False,
    ignore: str | Iterable[str] = (),
    **jit_options: Any,
) -> Any:
    """Compile `fn` once for each signature that it is called with. Use it in place of `jax.jit`.

    The result returns what `fn` returns, and changes what it changes. It follows changes to the
    globals and objects that `fn` reads, and compiles Python's loops, branches and boolean masks.
    Python runs any line that cannot be compiled, after one `FallbackWarning`. `stats` counts what
    has happened, and `explain` says why.

    Examples:
        >>> import jax.numpy as jnp, specjit
        >>> @specjit.specialize
        ... def shrink(x, limit):
        ...     while x.max() > limit:
        ...         x = x / 2
        ...     return x
        >>> shrink(jnp.array([8.0, 4.0]), 1.0).tolist()
        [1.0, 0.5]
        >>> shrink(jnp.array([3.0, 6.0]), 2.0).tolist()
        [0.75, 1.5]
        >>> specjit.stats(shrink).compiles
        1

    Args:
        fn: Any callable. Leave it out to get a decorator.
        static: Names or positions of parameters whose values are part of the signature.
        maxsize: How many signatures to keep; the least recently used go first. None keeps all.
        auto: Compile what `jax.jit` rejects: loops, branches, masks, and shapes from Python ints.
            If False, numbers, containers and effects also follow `jax.jit`'s conventions.
        fallback: Let Python run what cannot be compiled. If False, raise an error.
        persist: Store executables on disk, so that later processes neither trace nor compile.
        buckets: Dimensions to pad to a few sizes, for a function that masks the padding itself.
        dynamic: Let lengths that change share a few programs, with no change to the function.
            True finds the axes as they change, and a dict such as `{"x": 0}` names them.
        ignore: Paths to values that the result does not depend on, such as `"batch['name']"`.
        **jit_options: Those of `jax.jit`, such as `donate_argnames` and `static_argnames`.
    """
    values = static, maxsize, auto, fallback, persist, buckets, dynamic, ignore
    own = dict(zip(settings.OWN_OPTIONS, values, strict=True))
    return _decorate(fn, False, own | jit_options)


@overload
def generated(factory: Callable[P, Callable[..., R]], **options: Any) -> Specialized[P, R]: ...
@overload
def generated(
    factory: None = None, **options: Any
) -> Callable[[Callable[P, Callable[..., R]]], Specialized[P, R]]: ...
def generated(factory: object = None, **options: Any) -> Any:
    """Like `specialize`, and with its options, for code that is written anew for each signature.

    `factory` is called outside any trace, with a `jax.ShapeDtypeStruct` for each array and the
    value of each literal. It returns the implementation, which takes the same parameters.
    `dynamic` is not allowed.

    Examples:
        >>> import jax.numpy as jnp, specjit
        >>> @specjit.generated
        ... def norm(x):
        ...     return (lambda x: abs(x)) if x.ndim == 0 else lambda x: jnp.sqrt(x @ x)
        >>> float(norm(jnp.array([3.0, 4.0])))
        5.0
    """
    return _decorate(factory, True, options)
