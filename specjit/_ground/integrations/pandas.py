"""What pandas objects hold, without the caches that merely reading one fills in."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from specjit._ground.integrations import Integration
from specjit._ground.origins import package_of


def _summarizer(cls: type) -> Callable[[Any], tuple[object, ...]] | None:
    own = {base.__name__ for base in cls.__mro__ if package_of(base) == "pandas"}
    return _summary if own & {"DataFrame", "Series", "Index", "ExtensionArray"} else None


def _summary(value: Any) -> tuple[object, ...]:
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame | pandas.Series):
        columns = value.items() if value.ndim == 2 else [(value.name, value)]
        extras = [getattr(value, name, None) for name in value._metadata]
        own = vars(value).items()  # Those that the class has too are accessors, which it caches.
        extras += [pair for pair in own if pair[0][0] != "_" and not hasattr(type(value), pair[0])]
        return type(value), *value.axes, value.attrs, *extras, *(_values(c) for _, c in columns)
    if isinstance(value, pandas.RangeIndex):
        return value.name, value.start, value.stop, value.step
    if isinstance(value, pandas.MultiIndex):
        return *value.names, *value.levels, *value.codes
    if isinstance(value, pandas.Index):
        return value.name, _values(value)
    if isinstance(value, pandas.Categorical):
        return value.ordered, value.categories, value.codes
    if hasattr(value, "asi8"):  # Times, which are slow to box.
        return str(value.dtype), str(getattr(value, "freq", None)), value.asi8
    return str(value.dtype), value.to_numpy(dtype=object)


def _values(column: Any) -> object:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


INTEGRATION = Integration(
    has_orderless_sets=True,
    pure_native=["pandas"],
    summarizer=_summarizer,
    is_undone_by_pickle=True,
)
