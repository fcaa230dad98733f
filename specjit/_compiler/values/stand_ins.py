"""What a traced function gets for a Python number or a NumPy array.

To JAX it is a tracer. To all other code it has the type, the attributes and the operators of the
value that it stands for, and its `Values` works out what those give.
"""

import functools
import math
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from specjit._compiler.values.expressions import Expression
from specjit._compiler.values.staging import OPERATOR_OF_UFUNC
from specjit._ground import origins
from specjit._ground.jax_api.stand_ins import StandIn

if TYPE_CHECKING:
    from specjit._compiler.values.values import Values


@dataclass(eq=False)
class State:
    expression: Expression
    cls: type
    dtype: Any
    """None for a Python number."""
    tracer: Any = None
    """Its value in the program, if the program has it."""
    is_staged: bool = False
    """Whether the program has it without the prologue's help."""
    is_exact: bool = True
    """Whether `tracer` loses nothing of it, beyond rounding."""
    is_shared: bool = False
    """Whether the caller or another stand-in may have its memory."""
    in_jax: Callable[[], Any] | None = field(default=None, repr=False)
    """The same operation on tracers, for a shape that depends on a dynamic length."""


_FOR_NUMPY = frozenset({"__array__", "__array_function__", "__array_priority__", "__array_ufunc__"})
_OF_TRACERS = frozenset(
    {"aval", "as_array", "before_conversion", "is_array_to", "owner", "state", "to_concrete_value"}
)
_OUTLINE = frozenset({"shape", "ndim", "size"})
_OF_DTYPES = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type)
_own = object.__getattribute__


class HostValue(StandIn):
    __slots__ = ("owner", "state")
    owner: "Values"
    state: State

    def __init__(self, owner: "Values", state: State) -> None:
        self.owner, self.state = owner, state
        self._trace, self._line_info = owner.trace, None

    @property
    def aval(self) -> Any:  # type: ignore[override]
        return self.owner.aval_of(self)

    def as_array(self) -> Any:
        return self.owner.as_array(self)

    def before_conversion(self, dtype: Any) -> Any:
        state = self.state
        if state.is_exact or state.dtype is None or state.dtype.kind == np.dtype(dtype).kind:
            return self
        return self.owner.call_method("astype", self, jax.dtypes.canonicalize_dtype(dtype))

    def is_array_to(self, asker: FrameType) -> bool:
        return not self.owner.shows_itself(self, asker) or self.owner.allows_jax_use()

    def __getattribute__(self, name: str) -> Any:
        if name in _OF_TRACERS or name in _FOR_NUMPY or (name[0] == "_" and name[1:2] != "_"):
            return _own(self, name)
        owner, state, asker = _own(self, "owner"), _own(self, "state"), origins.asker()
        is_for_jax = origins.is_machinery(asker.f_code.co_filename)
        if name in _OUTLINE and (is_for_jax or state.dtype is not None):
            return _own(self, name)
        if name == "dtype" and not is_for_jax and state.dtype is not None:
            return owner.dtype_of(self)
        is_method = callable(getattr(state.cls, name, None)) and name[0] != "_"
        is_shared = is_method or name in ("T", "mT", "real", "imag")
        if is_for_jax or not (is_shared or owner.shows_itself(self, asker)):
            return self.as_array if name == "__jax_array__" else _own(self, name)
        if name == "__class__":
            return state.cls
        if name[0] == "_" and hasattr(state.cls, name):
            return _own(self, name)
        if is_method:
            return functools.partial(owner.call_method, name, self)
        if hasattr(state.cls, name) or (
            state.dtype is not None and hasattr(owner.example(self), name)
        ):
            return owner.attribute(name, self)
        if name[0] != "_" and hasattr(type(self.aval), name) and owner.allows_jax_use():
            return getattr(self.as_array(), name)
        raise AttributeError(
            f"{state.cls.__name__!r} object has no attribute {name!r}", name=name, obj=self
        )

    def __getattr__(self, name: str) -> Any:
        """Python asks here for whatever `__getattribute__` has refused."""
        if name[0] == "_" or self.owner.shows_itself(self, origins.asker()):
            message = f"{self.state.cls.__name__!r} object has no attribute {name!r}"
            raise AttributeError(message, name=name, obj=self)
        return super().__getattr__(name)  # type: ignore[no-untyped-call]

    def __bool__(self) -> bool:
        return self.owner.decide(self, bool)  # type: ignore[no-any-return]

    def __int__(self) -> int:
        return self.owner.decide(self, int)  # type: ignore[no-any-return]

    def __index__(self) -> int:
        return self.owner.decide(self, operator.index)  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return self.owner.decide(self, float)  # type: ignore[no-any-return]

    def __complex__(self) -> complex:
        return self.owner.decide(self, complex)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.owner.decide(self, lambda value: (pickle.loads, (pickle.dumps(value),)))

    def __format__(self, specification: str) -> str:
        return self.owner.text(self, lambda value: format(value, specification))

    def __str__(self) -> str:
        return self.owner.text(self, str)

    def __repr__(self) -> str:
        return self.owner.text(self, repr)

    def __getitem__(self, index: object) -> Any:
        if self.state.dtype is None:
            if not self.owner.allows_jax_use():
                raise TypeError(f"{self.state.cls.__name__!r} object is not subscriptable")
            return self.as_array()[index]
        return self.owner.operate("getitem", self, index)

    def __setitem__(self, index: object, value: object) -> None:
        self.owner.refuse_write()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.owner.decide(self, lambda value: np.array(value, *args))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        is_operator = method == "__call__" and ufunc in OPERATOR_OF_UFUNC and not options
        if is_operator and issubclass(type(inputs[0]), np.ndarray | np.generic):
            return self.owner.operate(OPERATOR_OF_UFUNC[ufunc], *inputs)
        if method == "at":  # It writes even to a read-only array.
            self.owner.refuse_write()
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.owner.call(function, *inputs, **options)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        if origins.is_jax(origins.asker().f_code.co_filename):
            return function.__wrapped__(*args, **kwargs)
        if function.__name__ in _OUTLINE:
            return function(jax.ShapeDtypeStruct(self.aval.shape, bool), *args[1:], **kwargs)
        if function in _OF_DTYPES:
            return function(*(self.owner.like(each) for each in args), **kwargs)
        return self.owner.call(function, *args, **kwargs)


class HostNumber(HostValue):
    """For a Python number or a NumPy scalar."""

    __slots__ = ()
    __iter__ = __len__ = __reversed__ = None  # type: ignore[assignment]

    def __hash__(self) -> int:  # type: ignore[override]
        return self.owner.hash_of(self)

    def __copy__(self) -> "HostNumber":
        return self

    def __deepcopy__(self, memo: object) -> "HostNumber":
        return self

    def __round__(self, digits: object = None) -> Any:
        return self.owner.call(round, self, digits)

    def __floor__(self) -> Any:
        return self.owner.call(math.floor, self)

    def __ceil__(self) -> Any:
        return self.owner.call(math.ceil, self)

    def __trunc__(self) -> Any:
        return self.owner.call(math.trunc, self)


class HostArray(HostValue):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(jax.ShapeDtypeStruct(self.aval.shape, bool))

    def __iter__(self) -> Iterator[Any]:
        if type(rows := (*self.aval.shape, None)[0]) is not int:
            return iter(self.as_array())  # type: ignore[no-any-return]
        return (self[at] for at in range(rows))

    def __contains__(self, item: object) -> bool:
        return bool(self.owner.operate("eq", self, item).any())

    def __copy__(self) -> Any:
        return self.owner.call_method("copy", self)

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()


def is_host(value: object) -> bool:
    return type(value) is HostNumber or type(value) is HostArray


def _define(name: str) -> None:
    def forward(self: HostValue, *others: Any) -> Any:
        return self.owner.operate(name, self, *others)

    def reflected(self: HostValue, other: Any) -> Any:
        return self.owner.operate(name, other, self)

    def in_place(self: HostValue, other: Any) -> Any:
        return self.owner.update(name, self, other)

    setattr(HostValue, f"__{name}__", forward)
    if hasattr(operator, f"__i{name}__"):
        setattr(HostValue, f"__r{name}__", reflected)
        setattr(HostArray, f"__i{name}__", in_place)


for _name in "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split():  # noqa: SIM905
    _define(_name)
for _name in "lt le gt ge eq ne neg pos abs invert".split():  # noqa: SIM905
    _define(_name)
setattr(HostValue, "__divmod__", lambda a, b: (a // b, a % b))  # noqa: B010
setattr(HostValue, "__rdivmod__", lambda b, a: (a // b, a % b))  # noqa: B010
