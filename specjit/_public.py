"""The names that `specjit` exports."""

import specjit.lax as lax
from specjit._api.decorators import generated, specialize
from specjit._api.enabling import disable, enable, report
from specjit._api.files import save, set_cache_dir, warm_start
from specjit._api.reports import explain, max_compiles, no_compiles, reset_stats, stats
from specjit._api.specialized import Specialized
from specjit._errors import (
    CacheWarning,
    FallbackWarning,
    RecompileWarning,
    SlowCheckWarning,
    SpecjitError,
)
from specjit._observe.listeners import Event, add_listener, remove_listener
from specjit._observe.stats import Stats
from specjit._shapes.bucket import Bucket
from specjit._testing.devices import get_n_cpu_devices_from_xla_flags, set_n_cpu_devices
from specjit._testing.fakes import fake_jit, fake_pmap, fake_pmap_and_jit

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
