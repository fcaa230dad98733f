"""What is known to be safe in other people's code. A missing entry costs speed, never a result."""

import sys
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PURE_STDLIB = _names(
    """
    _collections_abc _py_abc _pydecimal _strptime abc ast base64 bisect collections contextlib
    contextvars copy copyreg dataclasses difflib dis encodings enum fnmatch fractions functools
    graphlib hashlib heapq ipaddress json keyword numbers opcode operator pprint re reprlib
    statistics string struct textwrap token tokenize types typing annotationlib
    """
)
"""Python's own modules whose code reads only what it is given, and caches of that."""

HOUSEKEEPING = (
    "importlib._bootstrap",
    "jax._src.compiler",
    "jax._src.monitoring",
    "jax._src.xla_bridge",
    "linecache",
    "logging",
    "threading",
    "traceback",
    "warnings",
    "_py_warnings",
    "inspect",
    "coverage",
    "weakref",
    "_weakrefset",
)
"""What happens below these modules' frames does not reach the program."""

PURE_NATIVE = _names(
    """
    builtins _abc _ast _bisect _blake2 _codecs _collections _contextvars _datetime _functools
    _hashlib _heapq _json _md5 _operator _random _sha1 _sha2 _sha256 _sha3 _sha512 _sre _statistics
    _string _struct _thread _types _typing _warnings _weakref array binascii cmath collections
    contextvars datetime functools itertools math operator re types typing unicodedata weakref zlib
    _io.BytesIO _io.StringIO _io.text_encoding _pickle.dumps _pickle.Pickler
    _stat posix.fspath posix._path_normpath posix._path_splitroot_ex nt.fspath time.sleep
    decimal.Decimal atexit.register gc.collect
    sys._getframe sys._getframemodulename sys.audit sys.exc_info sys.exception sys.getsizeof
    sys.getfilesystemencoding sys.getfilesystemencodeerrors sys.getrecursionlimit sys.intern
    sys.is_finalizing sys.version_info sys.float_info
    jax jaxlib ml_dtypes numpy optree tree wrapt _wrappers pandas mujoco._enums pybind11_builtins
    scipy._lib scipy.fft scipy.integrate scipy.interpolate scipy.linalg scipy.ndimage scipy.optimize
    scipy.signal scipy.sparse scipy.spatial scipy.special scipy.stats
    """
)
"""Packages, modules and names whose native code computes from its arguments alone.

`hazards.py` has the few exceptions in them.
"""

ORDERLESS = _names("einops equinox flax gin keras mujoco numpyro pandas scipy")
"""Packages whose results do not depend on the order of their own sets, beyond rounding."""

CACHES = _names(
    """
    concurrent.futures.thread._threads_queues
    einops._backends._loaded_backends einops._backends._type2backend
    einops.einops._prepare_transformation_recipe einops.einops._reconstruct_from_shape
    equinox._module._module._abstract_module_registry
    equinox._module._module._currently_initialising
    equinox._module._module._has_dataclass_init equinox._module._module._module_info
    equinox._module._module._transform_types
    flax.ids.uuid flax.serialization._STATE_DICT_REGISTRY flax.serialization._error_context
    flax.nnx.graphlib.GRAPH_REGISTRY flax.nnx.graphlib.JAX_PYTREE_REGISTRY
    flax.nnx.graphlib.PYTREE_REGISTRY
    gin.config._ARG_SPEC_CACHE haiku._src.base.frame_ids
    jaxtyping._pytree_type._MetaPyTree.__getitem__
    """
)
"""Globals that only remember what could be computed again, or tell objects apart."""

CACHE_ENTRIES = {
    "object_name_uids": "keras.src.backend.common.global_state.GLOBAL_STATE_TRACKER",
}
"""The same for entries of a global that also holds settings."""


def is_pure_native(name: str) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:n]) in PURE_NATIVE for n in range(1, len(parts) + 1))


def caches() -> dict[int, Any]:
    """By id, those that have been imported. Other modules may have them under other names."""
    return {id(cache): cache for cache in map(find, CACHES) if cache is not None}


def find(name: str) -> Any:
    owner, _, last = name.rpartition(".")
    holder = sys.modules.get(owner) or (owner and find(owner))
    return getattr(holder, "__dict__", {}).get(last)
