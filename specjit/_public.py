"""The names that `specjit` exports."""

import specjit.lax as lax
from specjit._cache.api.decorators import generated, specialize
from specjit._cache.api.process import disable, enable, report, save, set_cache_dir, warm_start
from specjit._cache.api.reports import explain, max_compiles, reset_stats, stats
from specjit._cache.api.specialized import Specialized
from specjit._cache.lax.wrapper import LaxWrapper, lax_wrapper
from specjit._cache.padding.bucket import Bucket
from specjit._cache.testing.devices import get_n_cpu_devices_from_xla_flags, set_n_cpu_devices
from specjit._cache.testing.fakes import fake_jit, fake_pmap, fake_pmap_and_jit
from specjit._ground.errors import (
    CacheWarning,
    FallbackWarning,
    RecompileWarning,
    SlowCheckWarning,
    SpecjitError,
)
from specjit._ground.observe.ban import no_compiles
from specjit._ground.observe.events import Event, add_listener, remove_listener
from specjit._ground.observe.stats import Stats

__all__ = [
    "Bucket",
    "CacheWarning",
    "Event",
    "FallbackWarning",
    "RecompileWarning",
    "SlowCheckWarning",
    "Specialized",
    "SpecjitError",
    "Stats",
    "add_listener",
    "disable",
    "enable",
    "explain",
    "fake_jit",
    "fake_pmap",
    "fake_pmap_and_jit",
    "generated",
    "get_n_cpu_devices_from_xla_flags",
    "lax",
    "max_compiles",
    "no_compiles",
    "remove_listener",
    "report",
    "reset_stats",
    "save",
    "set_cache_dir",
    "set_n_cpu_devices",
    "specialize",
    "stats",
    "warm_start",
]

# Pickles then name public paths only, and stay valid however the package is laid out.
for _name in {*__all__} - {"lax"}:
    globals()[_name].__module__ = "specjit"
Specialized.CacheInfo.__module__ = "specjit"
LaxWrapper.__module__ = lax_wrapper.__module__ = "specjit.lax"
