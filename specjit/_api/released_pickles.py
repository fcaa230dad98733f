"""A user's pickle of a model names the modules that its specialized functions were made in."""

import sys

from specjit._api import settings, specialized
from specjit._compile import options
from specjit._lax import wrapper
from specjit._shapes import bucket

_MOVED = {
    "specjit._front": sys.modules["specjit._api"],
    "specjit._front.lax_wrapper": wrapper,
    "specjit._front.settings": settings,
    "specjit._front.specialized": specialized,
    "specjit._strategies.bucket": bucket,
    "specjit._strategies.options": options,
}


def keep_loadable() -> None:
    sys.modules.update(_MOVED)
