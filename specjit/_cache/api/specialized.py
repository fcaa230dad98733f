"""The object that `specialize` and `generated` return."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

import jax

from specjit._cache.api import ahead_of_time, pickling
from specjit._cache.api.settings import parse
from specjit._cache.dispatch import autoreload
from specjit._cache.dispatch.binder import make_binder, make_caller
from specjit._cache.dispatch.dispatcher import Dispatcher
from specjit._cache.dispatch.fallback import Fallback
from specjit._cache.dispatch.parameters import Parameters
from specjit._cache.padding.bucket import Padding
from specjit._cache.padding.bucketed import Bucketed
from specjit._cache.padding.dynamic import Dynamic
from specjit._cache.segments.segments import Segments
from specjit._cache.store import location, tiers
from specjit._ground.errors import OptionError
from specjit._ground.jax_api import context
from specjit._ground.observe.monitor import Monitor
from specjit._ground.origins import copy_metadata, name_of
from specjit._ground.python import cleanup
from specjit._ground.python.trace_state import current
from specjit._ground.signatures.signature import Call

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Specialized(autoreload.Reloadable, Generic[P, R]):
    """A function with a cache of compiled specializations. Make one with `specialize`.

    It keeps the function's name, docstring and signature, binds as a method, and pickles as a plain
    function does. `__wrapped__` is the plain function. `precompile`, `trace`, `lower` and
    `eval_shape` accept `jax.ShapeDtypeStruct`s, and raise `SpecjitError` if they need a value.

    `jax.export.export(f)` takes the arguments that are neither static nor literal. For a guarded
    function it holds every path, which needs up to 16 paths with results of one shape.
    """

    # With `__call__` as a slot, a call goes straight to the generated code.
    __slots__ = (
        "__call__",
        "__dict__",
        "__weakref__",
        "_bind",
        "_bucketed",
        "_dispatcher",
        "_dynamic",
        "_options",
        "_parameters",
        "_plain",
    )

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    class CacheInfo(NamedTuple):
        hits: int
        misses: int
        maxsize: int | None
        currsize: int

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(self, function: Callable[P, R], keywords: Mapping[str, Any]) -> None:
        name = self.__name__ = self.__qualname__ = name_of(function)
        copy_metadata(self, function)
        options = self._options = parse(keywords)
        parameters = Parameters(
            function,
            options.static,
            options.donate_argnums,
            options.in_shardings,
            ignore=options.ignore,
            has_lengths=bool(options.dynamic),
            auto=options.auto,
        )
        self._parameters = parameters
        monitor = Monitor(name, options.maxsize, parameters.dynamic_names)
        fallback = Fallback(functools.partial(Segments, monitor, options) if options.auto else None)
        dispatcher = self._dispatcher = Dispatcher(parameters, options, monitor, fallback)
        padding = Padding(options.buckets, parameters.dynamic_names)
        self._bucketed = Bucketed(dispatcher, padding)
        self._dynamic = Dynamic(dispatcher, options.dynamic) if options.dynamic else None
        padder = self._dynamic or self._bucketed
        bind = self._bind = make_binder(parameters, name, padding.length_names)
        pickling.attach_stand_ins(self, function, options.keywords)
        self._plain = context.is_disabled() or "jit" in context.faking.value

        def call_plain(*args: Any, **kwargs: Any) -> Any:
            statics, dynamics = bind(*args, **kwargs)
            return dispatcher.run_plain(statics, padding.unpadded(dynamics))

        def call_padded(*args: Any, **kwargs: Any) -> Any:
            return padder.run(*bind(*args, **kwargs))

        is_padded = options.dynamic or options.buckets
        caller = call_padded if is_padded else make_caller(parameters, name, dispatcher)
        setattr(self, "__call__", call_plain if self._plain else caller)  # noqa: B010
        autoreload.follow(self)

    def _become(self, new: Any) -> None:
        if not isinstance(new, Specialized):  # It has lost the decorator, and with it the options.
            new = Specialized(new, {})
        self._copy_from(new)

    def _after_reload(self) -> None:
        if self._parameters.are_outdated():
            function: Any = self._parameters.function
            options = self._options.keywords
            try:
                self._copy_from(Specialized(function, options))
            except OptionError:  # They name a parameter that is gone, which each call is to say.
                again = functools.partial(Specialized, function, options)
                setattr(self, "__call__", lambda *args, **kwargs: again()(*args, **kwargs))  # noqa: B010
                self._parameters.outdate()

    def _plain_version(self) -> Any:
        return None if self._options.generated else self.__wrapped__

    def keyed_parts(self) -> tuple[Any, ...]:
        return self.__wrapped__, self._options.keyed

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Specialized[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Specialized[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or isinstance(self.__wrapped__, staticmethod | MethodType):
            return self
        return BoundSpecialized(self, instance)

    def _bound_to(self, instance: object) -> "BoundSpecialized":
        """For pickles, in which `self` may still be blank."""
        return BoundSpecialized(self, instance)

    @classmethod
    def _find_or_create(cls, name: Callable[[], None] | None) -> Any:
        return pickling.find(name) or object.__new__(cls)

    def __reduce__(self) -> Any:
        return pickling.reduce(self, self.__wrapped__, self._options.keywords)

    def __setstate__(self, contents: Any) -> None:
        if not hasattr(self, "_options"):  # Otherwise it was found by name.
            Specialized.__init__(self, *(contents() if callable(contents) else contents))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        if self._parameters.state is None:
            return self
        function = copy.deepcopy(self.__wrapped__, memo)
        # The state may lead back here, as when an object holds its own specialized method.
        return memo.get(id(self)) or type(self)(function, self._options.keywords)

    def __repr__(self) -> str:
        return f"<specialized {self.__qualname__}>"

    def cache_info(self) -> CacheInfo:
        """Hits, misses and sizes, as `functools.lru_cache` reports them."""
        now = self._dispatcher.monitor.counters.snapshot()
        return self.CacheInfo(now.hits, now.misses, self._options.maxsize, now.size)

    def cache_clear(self) -> None:
        """Start afresh: free every specialization, and forget the statistics and the records."""
        self._dispatcher.cache_clear()
        self._dispatcher.builder.decisions.records.forget()
        self._dispatcher.monitor.reset()
        self._bucketed.check.cache_clear()
        if self._dynamic:
            self._dynamic.cache_clear()

    clear_cache = cache_clear

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile or load for these arguments, or each padded size. No argument is changed."""
        statics, dynamics = self._bind(*args, **kwargs)
        if self._plain or context.running_plain():
            return
        if self._options.persist:  # A build step has to leave the shared store filled.
            tiers.at(location.current()).distrust_receipts()
        # A background thread may compile on purpose while the main thread forbids it.
        with cleanup.Recovery(), current.having(ignores_main_threads_ban=True):
            if self._dynamic:
                self._dynamic.precompile(statics, dynamics)
            elif self._options.buckets:
                self._bucketed.precompile(statics, dynamics)
            else:
                call = Call.of(self._parameters, statics, dynamics, abstract=True)
                self._dispatcher.precompile(call)

    def _abstract_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        statics, dynamics = self._bind(*args, **kwargs)
        unpadded = self._bucketed.padding.unpadded(dynamics)
        return Call.of(self._parameters, statics, unpadded, abstract=True)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit`'s. The compiled program takes the same arguments."""
        builder, call = self._dispatcher.builder, self._abstract_call(args, kwargs)
        spelled = dict(enumerate(args)) | kwargs
        staged = ahead_of_time.AheadOfTime(builder, self._parameters, self._bind, call, spelled)
        return staged.traced()  # type: ignore[no-any-return]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit`'s, for the unpadded call.

        What its `compile()` returns takes the same arguments, or those without the statics, or
        without the statics and the literals. Another value for one of those is a `TypeError`.
        It writes NNX variables back. With guards it is one path, and raises on another.
        """
        return self.trace(*args, **kwargs).lower()  # type: ignore[no-any-return]

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result, with a `jax.ShapeDtypeStruct` for each array."""
        return ahead_of_time.eval_shape(self._dispatcher.builder, self._abstract_call(args, kwargs))


class BoundSpecialized(functools.partial[Any]):
    """`instance.method`. Unlike a bound method, it gives `self` to `lower` and the like too."""

    def __getattr__(self, name: str) -> Any:
        if name in ("precompile", "trace", "lower", "eval_shape"):
            return functools.partial(getattr(self.func, name), *self.args)
        if name == "__wrapped__":
            return MethodType(self.func.__wrapped__, *self.args)  # type: ignore[attr-defined]
        if name in ("__func__", "__self__"):
            return self.func if name == "__func__" else self.args[0]
        return getattr(self.func, name)

    def __reduce__(self) -> Any:
        return operator.methodcaller("_bound_to", *self.args), (self.func,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> "BoundSpecialized":
        return BoundSpecialized(self.func, *copy.deepcopy(self.args, memo))

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.func.__doc__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundSpecialized) and self._method() == other._method()

    def __hash__(self) -> int:
        return hash(self._method())

    def _method(self) -> MethodType:
        return MethodType(self.func, *self.args)
