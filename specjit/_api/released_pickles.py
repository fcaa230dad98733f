"""Users' pickles name the modules that our classes were in when they were written."""

import sys

from specjit import _errors
from specjit._api import settings, specialized
from specjit._compile import options
from specjit._lax import wrapper
from specjit._observe import stats
from specjit._shapes import bucket

_MOVED = {
    "specjit._base": sys.modules["specjit._observe"],
    "specjit._base.errors": _errors,
    "specjit._base.stats": stats,
    "specjit._front": sys.modules["specjit._api"],
    "specjit._front.lax_wrapper": wrapper,
    "specjit._front.settings": settings,
    "specjit._front.specialized": specialized,
    "specjit._strategies.bucket": bucket,
    "specjit._strategies.options": options,
}


def keep_loadable() -> None:
    sys.modules.update(_MOVED)
