"""Makes classes and modules report the use of their attributes, while some trace watches them."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from specjit._ground.facts import monitoring
from specjit._ground.objects import kinds
from specjit._ground.python import cleanup
from specjit._ground.python.cleanup import Hold
from specjit._ground.python.trace_state import current

_OWN_FILES = sys._getframe().f_code.co_filename.rpartition("hooks")[0]
_everywhere = monitoring.everywhere
_getframe, _get_ident = sys._getframe, threading.get_ident  # Their modules may be watched too.


def _report(owner: object, name: str, writes: bool) -> None:
    if listeners := current.recorders:
        caller = _getframe(2)
        # A native descriptor has no frame, so its reads seem to come from the hook that ran it.
        while caller.f_globals is globals() and caller.f_back:
            caller = caller.f_back
        if not caller.f_code.co_filename.startswith(_OWN_FILES):
            try:
                for listener in listeners:
                    listener.touched(owner, name, caller, writes)
            except KeyboardInterrupt as interrupt:  # On Python 3.11, a debugger would hide it.
                cleanup.notice(interrupt)
                raise
    if not listeners or len(_everywhere) > 1:
        me = _get_ident()
        for ident, others in tuple(_everywhere.items()):
            for listener in others if ident != me else ():
                listener.touched_elsewhere(owner, name)


def _hook(cls: type, method: str) -> Callable[..., Any]:
    own, writes = vars(cls).get(method), method != "__getattribute__"

    def hook(self: object, *arguments: Any) -> object:
        _report(self, arguments[0] if arguments else method, writes)
        if own is not None:
            return own.__get__(self, cls)(*arguments)
        return super.__getattribute__(super(cls, self), method)(*arguments)

    kinds.mark_hook(hook, own)
    return hook


def _hashes_by_identity(cls: type) -> bool:
    members = (kinds.unhooked(vars(base).get("__hash__", kinds.ABSENT)) for base in cls.__mro__)
    return next(m for m in members if m is not kinds.ABSENT) is vars(object)["__hash__"]


class _WatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> object:
        _report(self, name, False)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        _report(self, name, True)
        super().__setattr__(name, value)


def _install(target: Any) -> Iterator[cleanup.Undo]:
    yield functools.partial(_remove, target)
    if type(target) is ModuleType:
        target.__class__ = _WatchedModule
        return
    methods = ["__getattribute__", "__setattr__", "__delattr__"]
    for method in [*methods, "__hash__"] if _hashes_by_identity(target) else methods:
        type.__setattr__(target, method, _hook(target, method))


def _remove(target: object) -> None:
    if type(target) is _WatchedModule:
        ModuleType.__setattr__(target, "__class__", ModuleType)
    for method, member in tuple(vars(target).items()) if isinstance(target, type) else ():
        if (own := kinds.unhooked(member)) is kinds.ABSENT:
            type.__delattr__(target, method)
        elif own is not member:
            type.__setattr__(target, method, own)


def can_watch_module(module: ModuleType) -> bool:
    return type(module) in (ModuleType, _WatchedModule)


class Hooks:
    """The classes and modules that one trace watches."""

    def __init__(self) -> None:
        self._holds: dict[int, Hold] = {}

    def add(self, target: type | ModuleType) -> bool:
        """False if Python does not let its attributes be set."""
        if id(target) not in self._holds:
            try:
                hold = Hold(("hooks", id(target)), functools.partial(_install, target))
                self._holds[id(target)] = hold.__enter__()
            except TypeError:
                return False
        return True

    def remove_all(self) -> None:
        while self._holds:
            self._holds.popitem()[1].__exit__()
