"""An installed library that keeps a setting in each of the ways that libraries do."""

SOURCE = """
import collections, contextlib, contextvars, functools, importlib, os, sys, threading, types
import jax, jax.numpy as jnp, numpy as np

class Config:
    rate = 2.0
    def get(self): return self.rate
class Slotted:
    __slots__ = ("rate",)
class Local(threading.local):
    def __init__(self): self.stack = [2.0]

RATE, _private, _lazy = 2.0, 2.0, None
TABLE, _table, BY_TYPE, WEIGHTS = {"k": 2.0}, {"k": 2.0}, {float: lambda: 2.0}, np.full(3, 2.0)
config, slotted, space = Config(), Slotted(), types.SimpleNamespace(rate=2.0)
slotted.rate = 2.0
local, stacks, variable = threading.local(), Local(), contextvars.ContextVar("v", default=2.0)
_memo, _source, backend = {}, {"rate": 2.0}, types.ModuleType("backend")
backend.rate = 2.0

def constant(): return RATE
def private(): return _private
def set_private(value):
    global _private
    _private = value
def entry(): return TABLE["k"]
def any_entry(key="k"): return _table[key]
def missing_entry(): return _table.get("more", 2.0)
def registered(): return BY_TYPE[type(1.0)]()
def array(): return WEIGHTS
def attribute(): return config.rate
def by_method(): return config.get()
def slot(): return slotted.rate
def in_namespace(): return space.rate
def thread_local(): return getattr(local, "rate", 2.0)
def stack(): return stacks.stack[-1]
def context(): return variable.get()
def by_name(): return getattr(backend, "ra" + "te")
def default(settings=Config()): return settings.rate
def tagged(): return tagged.rate
tagged.rate = 2.0
def lazy():
    global _lazy
    if _lazy is None:
        _lazy = Config()
    return _lazy.rate
def memo(key="k"):
    if key not in _memo:
        _memo[key] = 2.0
    return _memo[key]
@functools.cache
def _cached(): return _source["rate"]
def cached(): return _cached()
def _closure():
    rate, held = 2.0, {"rate": 2.0}
    def get(): return rate
    def put(value):
        nonlocal rate
        rate = value
    def get_held(): return held["rate"]
    return get, put, get_held, held
in_closure, put, held_by_closure, held = _closure()
def _decorate(function):
    options = {"rate": 2.0}
    @functools.wraps(function)
    def wrapper(): return function(**options)
    wrapper.configure = options.update
    return wrapper
@_decorate
def decorated(rate): return rate
def imported():
    from installed_settings import RATE
    return RATE
def looked_up(): return importlib.import_module("installed_settings").RATE
def optional():
    try:
        import installed_extra
    except ImportError:
        return 2.0
    return 3.0
@functools.singledispatch
def dispatched(value): return 2.0
def overloaded(): return dispatched(1)
def helper(): return 2.0
def calls_helper(): return helper()
class Base:
    rate, options = 2.0, {"rate": 2.0}
    def method(self): return 2.0
    def class_rate(self): return self.rate
    def class_option(self): return self.options["rate"]
class Layer(Base): pass
def method(): return Layer().method()
def class_rate(): return Layer().class_rate()
def class_option(): return Layer().class_option()
"""

CHANGES = {
    "constant": "installed.RATE = 3.0",
    "private": "installed.set_private(3.0)",
    "entry": "installed.TABLE['k'] = 3.0",
    "any_entry": "installed._table['k'] = 3.0",
    "missing_entry": "installed._table['more'] = 3.0",
    "registered": "installed.BY_TYPE[float] = lambda: 3.0",
    "array": "installed.WEIGHTS[:] = 3",
    "attribute": "installed.config.rate = 3.0",
    "by_method": "installed.config.rate = 3.0",
    "slot": "installed.slotted.rate = 3.0",
    "in_namespace": "installed.space.rate = 3.0",
    "thread_local": "installed.local.rate = 3.0",
    "stack": "installed.stacks.stack.append(3.0)",
    "context": "installed.variable.set(3.0)",
    "by_name": "installed.backend.rate = 3.0",
    "default": "installed.default.__defaults__[0].rate = 3.0",
    "tagged": "installed.tagged.rate = 3.0",
    "lazy": "installed.lazy(); installed._lazy.rate = 3.0",
    "memo": "installed._memo['k'] = 3.0",
    "cached": "installed._source['rate'] = 3.0; installed._cached.cache_clear()\n"
    "installed.cached()",
    "in_closure": "installed.put(3.0)",
    "held_by_closure": "installed.held['rate'] = 3.0",
    "decorated": "installed.decorated.configure(rate=3.0)",
    "imported": "import installed_settings; installed_settings.RATE = 3.0",
    "looked_up": "import installed_settings; installed_settings.RATE = 3.0",
    "optional": "import sys; sys.path.append(installed.__file__ + '.extra')",
    "overloaded": "installed.dispatched.register(int, lambda value: 3.0)",
    "calls_helper": "installed.helper = lambda: 3.0",
    "method": "installed.Layer.method = lambda self: 3.0",
    "class_rate": "installed.Layer.rate = 3.0",
    "class_option": "installed.Base.options['rate'] = 3.0",
}
"""For each function that gives 2, what makes it give 3."""

FILES = {
    "site-packages/installed.py": SOURCE,
    "site-packages/installed_settings.py": "RATE = 2.0",
    "site-packages/installed.py.extra/installed_extra.py": "",
}
