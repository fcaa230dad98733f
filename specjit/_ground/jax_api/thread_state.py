"""Lets a guard put back what JAX's and NumPy's context managers have set for this thread."""

import contextvars
import functools
from typing import Any

import numpy as np

from specjit._ground.jax_api.features import COMPILING
from specjit._ground.python import cleanup

_config, _core = COMPILING.need(".config"), COMPILING.need(".core")
_Setting = COMPILING.need(".config:config_ext.Config")
_UNSET = COMPILING.need(".config:config_ext.unset")
_source_info = COMPILING.need(".source_info_util:_source_info_context", otherwise=None)
_members = *vars(_config).values(), *vars(_core).values()
_settings = [member for member in _members if isinstance(member, _Setting)]


def include(user_context: Any) -> None:
    """For what `jax.make_user_context` gave."""
    _settings.extend(each for each in vars(user_context).values() if isinstance(each, _Setting))


def _save() -> cleanup.Undo:
    values = [setting.get_local() for setting in _settings]
    return functools.partial(_restore, values, _source_info.context, contextvars.copy_context())


def _restore(values: list[Any], source_info: Any, variables: contextvars.Context) -> None:
    for setting, value in zip(_settings, values, strict=False):
        if setting.get_local() is not value:
            # Some settings have a copy in C++.
            if hook := getattr(setting, "_update_thread_local_hook", None):
                hook(None if value is _UNSET else value)
            setting.set_local(value)
    _source_info.context = source_info
    np.seterr(**variables.run(np.geterr))


if _source_info is not None:
    cleanup.preserve(_save)
