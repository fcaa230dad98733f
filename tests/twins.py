"""Two copies of one module, whose `program` is specialized in one and plain in the other."""

import collections
import linecache
import textwrap
import types

import jax
import jax.numpy as jnp
import numpy as np

import specjit

IMPORTS = "import collections, math, jax, jax.numpy as jnp, numpy as np\nX = jnp.arange(1.0, 4.0)\n"
NUMBERS = bool, int, float, complex, np.generic, np.ndarray


def define(source):
    source = IMPORTS + textwrap.dedent(source).strip() + "\n"
    name = f"<twin {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # As a notebook does.
    exec(compile(source, name, "exec"), namespace := {"__name__": "twin"})
    return namespace


def _parts(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if isinstance(value, types.FunctionType):
        return [(n, cell.cell_contents) for n, cell in enumerate(value.__closure__ or ())]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, types.SimpleNamespace) or type(value).__module__ == "twin":
        return list(vars(value).items())
    if isinstance(value, type) and value.__module__ == "twin":
        return [pair for pair in vars(value).items() if not pair[0].startswith("__")]
    return None


def _assert_close(ours, theirs, place):
    if jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key):
        ours, theirs = map(jax.random.key_data, (ours, theirs))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (place, ours, theirs)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if theirs.dtype.kind in "fc":
        error = 1e4 * np.finfo(theirs.dtype).eps ** 1.25
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        assert np.allclose(ours, theirs, 0, error * scale, True), (place, ours, theirs)
    else:
        assert np.array_equal(ours, theirs), (place, ours, theirs)


def assert_alike(ours, theirs, place="result", is_result=True, seen=None):
    """In types, values, order and aliasing. Only a result's numbers may have become arrays."""
    seen = {} if seen is None else seen
    assert not issubclass(type(ours), jax.core.Tracer), f"{place} is a tracer"
    if is_result and isinstance(theirs, NUMBERS) and isinstance(ours, jax.Array):
        narrowed = jnp.asarray(theirs)
        if isinstance(theirs, np.generic | np.ndarray) and narrowed.dtype != theirs.dtype:
            assert theirs.dtype.kind in "iu" and np.array_equal(narrowed, theirs), (place, ours)
        return _assert_close(ours, narrowed, place)
    assert type(ours).__qualname__ == type(theirs).__qualname__, (place, ours, theirs)
    parts = _parts(theirs)
    is_immutable = isinstance(theirs, tuple | types.MethodType)
    if not is_immutable and (parts is not None or isinstance(theirs, np.ndarray)):
        known = seen.get(id(ours)), seen.get(id(theirs))
        assert known[0] == known[1], f"{place} is {known[0]}, and in the plain call {known[1]}"
        if known[0]:
            return
        seen[id(ours)] = seen[id(theirs)] = place
    if parts is not None:
        assert [key for key, _ in _parts(ours)] == [key for key, _ in parts], place
        for (key, our_part), (_, part) in zip(_parts(ours), parts, strict=True):
            assert_alike(our_part, part, f"{place}[{key!r}]", is_result, seen)
    elif isinstance(theirs, jax.Array | np.ndarray | np.generic):
        _assert_close(ours, theirs, place)
    elif isinstance(theirs, (*NUMBERS, str, bytes)):
        assert repr(ours) == repr(theirs), (place, ours, theirs)
    elif isinstance(theirs, set | frozenset):
        assert ours == theirs, place


class Twins:
    """Arguments are given as text, so that each module passes its own objects."""

    def __init__(self, source, **options):
        self.ours, self.theirs = define(source), define(source)
        self.f, self.error = specjit.specialize(self.ours["program"], **options), None

    def run(self, statement):
        for namespace in self.ours, self.theirs:
            exec(statement, namespace)

    def _outcome(self, function, namespace, arguments, way):
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({arguments})", namespace)
        try:
            result, self.error = way(function, *args, **kwargs), None
        except (ArithmeticError, LookupError, AssertionError, ValueError, TypeError) as error:
            result, self.error = type(error).__name__, error
        variables = {name: value for name, value in namespace.items() if name[:2] != "__"}
        return result, {"arguments": (args, kwargs), "globals": variables}

    def call(self, arguments, way=lambda f, /, *args, **kwargs: f(*args, **kwargs), raises=False):
        """Compare the result and all the state. With `raises=None`, the call may raise or not."""
        expected, state = self._outcome(self.theirs["program"], self.theirs, arguments, way)
        has_raised = self.error is not None
        assert raises in (None, has_raised), repr(self.error)
        result, our_state = self._outcome(self.f, self.ours, arguments, way)
        if self.error and not has_raised:
            raise self.error
        seen = {}
        assert_alike(our_state, state, "state", False, seen)
        assert_alike(result, expected, "result", True, seen)
        return result

    def calls(self, *each):
        """Gives the number of compiles so far, after checking that no call has fallen back."""
        for arguments in each:
            self.call(arguments)
        stats = specjit.stats(self.f)
        assert not stats.fallbacks, specjit.explain(self.f)
        return stats.compiles
