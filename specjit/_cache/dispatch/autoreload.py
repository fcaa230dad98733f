"""Lets IPython's `%autoreload` update our wrappers in place, as it does plain functions.

It has two algorithms. One patches a module's changed functions, and gives up at a wrapper, which
has no `__closure__`. The other runs the module again, and updates old objects by a list of rules.
"""

import functools
import importlib
import sys
import weakref
from types import FunctionType, MethodType
from typing import Any

from specjit._ground.objects import kinds

_AUTORELOAD = "IPython.extensions.autoreload"
_BOUND = (MethodType, functools.partial)


class Reloadable(kinds.Wrapper):
    __slots__ = ()

    def _become(self, new: object) -> None:
        """The module has run again, and has `new` in place of this."""

    def _after_reload(self) -> None:
        """Any plain function may have been changed in place."""

    def _plain_version(self) -> Any:
        """A function that does the same, if it has one."""

    def _copy_from(self, new: object) -> None:
        for slot in kinds.slots_of(type(self)):
            slot.__set__(self, slot.__get__(new))
        vars(self).clear()
        vars(self).update(vars(new))


_wrappers: weakref.WeakKeyDictionary[Reloadable, None] = weakref.WeakKeyDictionary()


def follow(wrapper: Reloadable) -> None:
    _wrappers[wrapper] = None
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None or _AUTORELOAD in sys.modules:  # It may be switched on later.
        _join(importlib.import_module(_AUTORELOAD))


@functools.cache
def _join(autoreload: Any) -> None:
    if not all(hasattr(autoreload, name) for name in ("UPDATE_RULES", "ModuleReloader")):
        return
    autoreload.UPDATE_RULES.insert(0, (_involves_wrapper, functools.partial(_update, autoreload)))
    check = autoreload.ModuleReloader.check

    @functools.wraps(check)
    def check_then_follow(*args: Any, **kwargs: Any) -> Any:
        result = check(*args, **kwargs)
        for wrapper in list(_wrappers):
            wrapper._after_reload()
        return result

    autoreload.ModuleReloader.check = check_then_follow


def _unbound(member: object) -> Any:
    """A class method comes bound."""
    return getattr(member, "__func__", member) if isinstance(member, _BOUND) else member


def _involves_wrapper(old: object, new: object) -> bool:
    old, new = _unbound(old), _unbound(new)
    if type(old) is FunctionType and isinstance(new, Reloadable):
        # A method is better replaced, which a class does when no rule applies.
        return "." not in old.__qualname__ and type(new._plain_version()) is FunctionType
    return isinstance(old, Reloadable) and type(new) in (type(old), FunctionType)


def _update(autoreload: Any, old: Any, new: Any) -> None:
    old, new = _unbound(old), _unbound(new)
    if type(old) is FunctionType:  # It has gained the decorator.
        autoreload.update_generic(old, new._plain_version())
    elif old is not new:
        old._become(new)
