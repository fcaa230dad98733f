"""Functions that between them meet every rule. Each has the specs of its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from padded import direction

KEY = jax.random.key(0)
MESH = jax.sharding.Mesh(jax.devices()[:1], "device")
MODES = ("clip", "fill", "promise_in_bounds")
SUM, MAX, MIN = (0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)
RBG, UNSAFE_RBG = (jax.random.key(0, impl=name) for name in ("rbg", "unsafe_rbg"))


@jax.custom_vjp
def centred_backward(x, scale):
    return jnp.tanh(x) * scale


centred_backward.defvjp(
    lambda x, scale: (centred_backward(x, scale), x),
    lambda x, g: (g - g.mean(0), (g * x).sum() / x.shape[0]),
)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x), x.argmax(0)


@straight_through.defjvp
def _(primals, tangents):
    out = straight_through(*primals)
    return out, (tangents[0] - tangents[0].mean(0), np.zeros(out[1].shape, jax.dtypes.float0))


def with_gradient(function):
    """Its results, and its derivatives both ways, all inside the trace."""

    def run(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(results), jax.jvp(function, arrays, arrays)[1]

    return run


def convolve(x, kernel, stride, padding, **dilations):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        x, kernel, (stride,), padding, dimension_numbers=numbers, **dilations
    )


def pool(x, initial, combine, stride, padding, *dilations):
    padding = padding if isinstance(padding, str) else [padding, (0, 0)]
    return lax.reduce_window(x, initial, combine, (3, 1), (stride, 1), padding, *dilations)


def gradient_of(function):
    """Inside the trace, for a cotangent that is finite whatever the results are."""

    def run(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(jax.tree.map(direction, results))

    return run


def recur(x, w, reverse):
    def step(state, row):
        return jnp.tanh(w @ state + jnp.log(row * row)), state.sum()

    return lax.scan(step, x[0], x, reverse=reverse)


def halve_until_small(x):
    return lax.while_loop(lambda x: ~(jnp.abs(x).max() < 0.1), lambda x: x / 2, x)


def seeded_bits(seed):
    return jax.random.bits(jax.random.fold_in(jax.random.clone(jax.random.key(seed)), seed))


def fold_in_each(key, x):
    ids = jnp.arange(x.size).reshape(x.shape)
    return jax.vmap(jax.vmap(lambda each: jax.random.fold_in(key, each)))(ids)


def positive(x):
    return x @ x.mT + jnp.eye(3)


DIFFERENTIABLE = {
    "broadcasting": ("n,3 3 .", lambda x, w, s: [jnp.log(x * x) * w, s / x, x**2 * s, w[None] / x]),
    "two lengths": ("n m", lambda x, y: jnp.sqrt(jnp.abs(x[:, None] * y)).mean(1)),
    "reductions": (
        "n,m",
        lambda x: [x.sum(0), x[:, :3].prod(1), x.max(), x.min(0), x.var(), x.mean(1)],
    ),
    "softmax": ("n,3", lambda x: [jax.nn.softmax(x, 0), jax.nn.logsumexp(x, 0), jax.nn.gelu(x)]),
    "dots": ("n,3 3,m n,m", lambda x, w, y: [x @ w, x.T @ y, jnp.einsum("ab,ab->a", y, y)]),
    "cumsum": ("n,2", lambda x: [lax.cumsum(x, 0), lax.cumsum(x, 0, True), lax.cummax(x, 1)]),
    "slices": ("n,3", lambda x: [x[-1], x[1:], x[:-2], x[::2], x[-3:, 1], x[x.shape[0] // 2 :]]),
    "lax.slice": (
        "n,3",
        lambda x: [
            lax.slice(x, (1, 0), (x.shape[0], 2), (2, 1)),
            lax.slice_in_dim(x, x.shape[0] - 3, x.shape[0] - 1),
            x[x.shape[0] - x.shape[0] % 4 :].sum(0),
        ],
    ),
    "dynamic slices": (
        "n,3 i:6",
        lambda x, starts: [
            result
            for i in starts
            for result in (
                lax.dynamic_slice(x, (i, 1), (2, 2)),
                lax.dynamic_slice_in_dim(x, i, x.shape[0] - 2),
                lax.dynamic_update_slice(x, x[:2] * 2, (i, 0)),
                lax.dynamic_update_slice(x, x[: x.shape[0] // 2, :2] * 2, (i, 1)),
            )
        ],
    ),
    "rev": ("n,m", lambda x: [lax.rev(x, (0, 1)), x[::-1], jnp.roll(x, 2, 0)]),
    "pad": (
        "n,m .",
        lambda x, fill: [
            lax.pad(x, fill, [(1, 2, 1), (-1, 3, 0)]),
            lax.pad(x, fill, [(x.shape[1], -1, 0), (0, -x.shape[1] % 4, 0)]),
            lax.pad(x[:2], fill, [(x.shape[0] - 4, 0, 2), (0, 0, 0)]),
            jnp.pad(x, 2, mode="edge"),
        ],
    ),
    "joins": (
        "n,2 m,2",
        lambda x, y: [
            jnp.concatenate([x, y[:1], y, x]),
            jnp.concatenate([x, x], 1),
            jnp.stack([x, -x], 1),
            jnp.unstack(x, axis=1),
            jnp.tile(x, (2, 2)),
            lax.split(x, (1, x.shape[0] - 3, 2)),
        ],
    ),
    "reshapes": (
        "n,m,2",
        lambda x: [
            x.ravel(),
            x.reshape(x.shape[0], -1),
            x.reshape(2, x.shape[1], 1, -1),
            x[:, 0].reshape(-1),
            x[:, 0].T.reshape(-1),
            lax.reshape(x, (2 * x.shape[0], x.shape[1]), (2, 0, 1)),
        ],
    ),
    "sorts": ("n,3", lambda x: [jnp.sort(x, 0), jnp.sort(x, 1), x[x[:, 0].argsort()]]),
    "top_k": ("3,n", lambda x: [lax.top_k(x, 3), lax.top_k(x, x.shape[1] - 1), lax.top_k(x.T, 2)]),
    "gathers": (
        "n,3 i:m u:5",
        lambda x, i, u: [
            *(x.at[index].get(mode=mode) for mode in MODES for index in (i, u, (i, i % 3))),
            jnp.take_along_axis(x, i[:, None] + jnp.arange(3), 0),
            jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, x.shape[0] - 2))(i),
        ],
    ),
    "scatters": (
        "n,3 i:m m,3",
        lambda x, i, y: [
            *(x.at[i].add(y, mode=mode) for mode in ("clip", "drop")),
            x.at[i].subtract(y),
            # Older versions get the derivative of these wrong for an index that is out of bounds.
            *(extreme(y) for extreme in (x.at[i % 4].min, x.at[i % 4].max)),
        ],
    ),
    "scattered windows": (
        "n,m i:.",
        lambda x, i: [
            x.at[1:].set(x[:-1]),
            x.at[:-1, 2:].add(x[1:, :-2]),
            x.at[i, 1:].set(x[0, 1:] * 2),
            x.at[-1].multiply(x[0]),
            x.at[::2].set(0.5),
            jax.vmap(lambda row: row.at[i].set(row.sum()))(x),
        ],
    ),
    "batched convolutions": (
        "n,4,m 3,m,2",
        lambda x, k: [convolve(x, k, 1, "VALID"), convolve(x.swapaxes(0, 1), k[:1], 2, "VALID")],
    ),
    "pools": (
        "n,2",
        lambda x: [
            *(pool(x, *kind, 2, edges) for kind in (SUM, MAX, MIN) for edges in ("VALID", (2, 0))),
            *(pool(x, *SUM, stride, edges) for stride in (1, 2) for edges in ("SAME", (-1, 3))),
        ],
    ),
    "odd indices": (
        "n,3 i:m m,3",
        lambda x, i, y: [
            x[i.astype(np.int8)],
            x.at[i].get(mode="fill", fill_value=7, wrap_negative_indices=False),
            x.at[i].add(y, mode="drop", wrap_negative_indices=False),
            x.at[jnp.arange(y.shape[0])].multiply(y, unique_indices=True, indices_are_sorted=True),
            x.at[jnp.arange(y.shape[0]) * 2].set(y, mode="drop"),
        ],
    ),
    "scans": ("n,3 3,3", lambda x, w: [recur(x, w, False), recur(x, w, True)]),
    "padded carry": ("n,3 n", lambda x, c: lax.scan(lambda c, row: (c * row, c.mean()), c, x.T)),
    "cond": (
        "n,m b:.",
        lambda x, flag: [
            lax.cond(flag, lambda x: x / x.sum(0), lambda x: x[::-1], x),
            lax.cond(~flag, lambda: x.std(), lambda: x.max()),
            lax.platform_dependent(x, tpu=jnp.sin, default=lambda x: x - x.mean()),
        ],
    ),
    "remat": ("n,3 3", jax.checkpoint(lambda x, w: jnp.log(x * x * w * w).mean(0))),
    "custom_jvp": ("n,3", lambda x: [straight_through(x)[0] * x, jax.nn.relu(x).mean(0)]),
    "linalg": (
        "n,3,3 3,m",
        lambda x, b: [
            jnp.linalg.cholesky(positive(x)),
            jnp.linalg.eigvalsh(positive(x)),
            jnp.linalg.svdvals(x),
            jnp.linalg.qr(positive(x))[1],
            jnp.linalg.inv(positive(x)),
            jnp.linalg.solve(positive(x[0]), b),
            jnp.abs(jnp.fft.rfft(x)),
        ],
    ),
}
OTHERS = {
    "quantiles": ("n,3", lambda x: [jnp.median(x, 0), jnp.percentile(x, 30.0)]),
    "products": (
        "n,2",
        lambda x: [
            x.prod(0),
            *(
                scan(x, 0, reverse)
                for scan in (lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
                for reverse in (False, True)
            ),
        ],
    ),
    "convolutions": (
        "m,n,2 3,2,2",
        lambda x, k: [
            convolve(x, k, 1, "SAME"),
            convolve(x, k, 2, "SAME"),
            convolve(x, k, 2, "VALID"),
            convolve(x, k, 1, [(4, 0)], rhs_dilation=(2,)),
            convolve(x, k, 1, [(-1, 2)]),
            convolve(x, k, 1, [(2, -1)]),
            # Whether XLA multiplies by the zeros that dilate an operand depends on the backend.
            convolve(x, jnp.nan_to_num(k, posinf=2, neginf=-2), 1, [(1, 2)], lhs_dilation=(2,)),
            convolve(x, k[:, :1], 1, "SAME", feature_group_count=2),
        ],
    ),
    "a kernel with a length": (
        "2,n+m,2 m,2,1",
        lambda x, k: [
            convolve(x, k, 1, "VALID"),
            convolve(x, k, 2, "SAME"),
            convolve(x, k, 1, [(k.shape[0], 0)], rhs_dilation=(2,)),
            convolve((x > 0).astype(int), (k > 0).astype(int), 1, "VALID"),
        ],
    ),
    "a kernel's gradient": (
        "2,n,2 3,2,2",
        lambda x, k: gradient_of(lambda k: [convolve(x, k, 1, "SAME"), convolve(x, k, 2, "VALID")])(
            k
        ),
    ),
    "pools past the end": (
        "n,2",
        lambda x: [
            gradient_of(lambda x: [pool(x, *MAX, 2, "SAME"), pool(x, *MIN, 1, "SAME")])(x),
            *(pool(x, *kind, 1, (-1, 3), (2, 1), (2, 1)) for kind in (SUM, MAX)),
        ],
    ),
    "narrow floats": (
        "n,2",
        lambda x: [
            result.astype(np.float32)
            for y in (x.astype(dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn))
            for result in (y.max(0), y.min(0), y.argmax(0), jnp.sort(y, 0))
        ],
    ),
    "a named axis": (
        "n,3",
        jax.vmap(lambda x: [f(x, "i") for f in (lax.psum, lax.pmax, lax.pmin)], axis_name="i"),
    ),
    "custom_vjp": ("n,3 .", centred_backward),
    "custom_vjp inside": (
        "n,3 .",
        jax.grad(lambda x, s: (centred_backward(x, s) ** 2).sum(), (0, 1)),
    ),
    "bits": (
        "i:n,2 b:n",
        lambda i, b: [
            *(f(i, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)),
            *(b.all(), b.any(), b.sum(), b.argmin(), b.max(), i.min(0), i.max(0)),
        ],
    ),
    "ties": (
        "b:n",
        lambda b: [
            jnp.where(b, -jnp.inf, -jnp.inf).argmax(),
            jnp.where(b, jnp.nan, jnp.inf).argsort(),
            jnp.where(b, 2**31 - 1, 0).argsort(),
            jnp.argsort(b, descending=True),
            lax.top_k(jnp.where(b, -np.float32("nan"), -jnp.inf), 4),
            lax.sort((b, jnp.arange(b.size) * -1j), num_keys=2),
        ],
    ),
    "lengths as values": (
        "n,m",
        lambda x: [
            jnp.arange(x.shape[0]),
            jnp.full(x.shape, 2.0),
            x / x.size + (x.shape[0] % 3) * (-x.shape[1] // 2),
            jnp.tril(x),
            jnp.empty(x.shape).at[:].set(x),
        ],
    ),
    "any reducer": (
        "n,2",
        lambda x: [
            lax.reduce(x, 0.0, lambda a, b: b + a, (0,)),
            lax.reduce((x, x), (5.0, 0.5), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (0,)),
            pool(x, 1.0, lambda a, b: a * b, 2, "SAME"),
            pool(x, 1.0, lax.add, 1, "VALID"),
            pool(x, 1.0, lax.add, 2, (2, 0), (2, 1)),
        ],
    ),
    "while": ("n,3", lambda x: [halve_until_small(x), jax.vmap(halve_until_small)(x)]),
    "while in a scan": ("n,3", lambda x: lax.map(halve_until_small, x)),
    "random": (
        "n,m",
        lambda x: [
            jax.random.normal(KEY, (x.shape[0], 3)),
            jax.random.uniform(KEY, (2, *x.shape)),
            jax.random.categorical(KEY, x),
            jax.random.key_data(jax.random.split(KEY, x.shape)),
            jax.vmap(jax.random.normal)(jax.random.split(KEY, x.shape[0])),
            jax.random.key_data(fold_in_each(RBG, x)),
            jax.vmap(seeded_bits)(jnp.arange(x.shape[0])),
            jax.random.key_data(jax.random.wrap_key_data(jax.random.bits(KEY, (x.shape[0], 2)))),
        ],
    ),
    "annotations": (
        "n,3",
        lambda x: [
            jax.device_put(x, jax.devices()[0]),
            checkpoint_name(x, "x"),
            lax.optimization_barrier(x),
            lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P())),
            lax.bitcast_convert_type(x, np.uint8),
        ],
    ),
    "iterations": (
        "n,3,3",
        lambda x: [
            *(f(x * x, 1.5) for f in (lax.igamma, lax.igammac, lax.igamma_grad_a)),
            lax.betainc(x * x, 2.0, 0.25),
            jnp.abs(jnp.linalg.eigvals(x)).sum(1),
            lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(x)[1], 3),
        ],
    ),
    "searches": (
        "n i:m",
        lambda x, i: [
            jnp.nonzero(x > 0, size=3),
            jnp.bincount(jnp.abs(i), length=6),
            jax.ops.segment_sum(i, i, 4),
        ],
    ),
}
CASES = DIFFERENTIABLE | OTHERS
ONLY_FINITE = {"while", "while in a scan", "iterations", "linalg"}
"""On other values their loops never end, or LAPACK complains."""

# What the rules cannot get right for every value. Each function takes a matrix of `n` by 3.
REFUSED = [
    ("fft", lambda x: jnp.fft.fft(x, axis=0)),
    ("cholesky", lambda x: jnp.linalg.cholesky(x @ x.T)),
    ("approx_top_k", lambda x: lax.approx_max_k(x.T, 2)),
    ("pure_callback", lambda x: jax.pure_callback(np.sum, jax.typeof(x[0, 0]), x)),
    ("debug_callback", lambda x: jax.debug.callback(print, x)),
    ("random_bits", lambda x: jax.random.bits(RBG, x.shape)),
    ("random_gamma", lambda x: jax.random.gamma(KEY, x * x)),
    ("random_fold_in", lambda x: fold_in_each(UNSAFE_RBG, x.T)),
    ("reduce", lambda x: lax.reduce(x, 5.0, lax.add, (0,))),
    ("reduce", lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, (0,))),
    ("reduce", lambda x: lax.reduce(x, 0.0, lambda a, b: a + b / x.shape[0], (1,))),
    ("reduce_window", lambda x: pool(x, 1.0, lax.add, 1, "SAME")),
    ("reduce_window", lambda x: pool(x, x[0, 0], lax.max, 2, "SAME")),
    ("select_and_gather_add", lambda x: jax.jvp(lambda x: pool(x, *MAX, 1, "SAME"), [x], [x])),
    ("conv_general_dilated", lambda x: lax.conv(*[x.T[None] * 1j] * 2, (1,), "SAME")),
    ("sort", lambda x: jnp.argsort(x, 0, stable=False)),
    ("gather", lambda x: x.at[jnp.arange(9)].get(mode="fill", fill_value=x.shape[0])),
    ("scatter", lambda x: x.at[jnp.arange(2)].apply(lambda entry: entry / x.shape[0])),
]
REFUSED_UNDER_A_DERIVATIVE = [
    ("reduce_prod", lambda x: x.prod(0)),
    ("cumprod", lambda x: lax.cumprod(x)),
    ("cummax", lambda x: lax.cummax(x, reverse=True)),
    ("cumlogsumexp", lambda x: lax.cumlogsumexp(x)),
    ("conv_general_dilated", lambda x: convolve(x[None], x[:2, :, None], 1, "VALID")),
    ("sort", lambda x: lax.sort(x, 0, is_stable=False)),
    ("reduce_window_max", lambda x: pool(x, *MAX, 1, "SAME")),
]
