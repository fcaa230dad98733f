"""Programs that mix array code with host code.

Each takes `part`, a decorator for the functions that someone would split off by hand. With
`jax.jit` that is the split by hand. With the identity it is the plain program.
"""

import io
import logging
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.integrate
import scipy.optimize
from tqdm import tqdm

PROGRAMS = {}
log = logging.getLogger("with_host_code")
log.addHandler(logging.NullHandler())
log.setLevel(logging.INFO)
log.propagate = False


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def mlp(width=32):
    return [(normal(width, width, seed=n) / 6, jnp.zeros(width)) for n in range(3)]


def error(layers, x, y):
    for w, b in layers:
        x = jnp.tanh(x @ w + b)
    return jnp.mean((x - y) ** 2)


def descend(layers, x, y):
    loss, slopes = jax.value_and_grad(error)(layers, x, y)
    return jax.tree.map(lambda w, slope: w - 0.1 * slope, layers, slopes), loss


@program
def step_that_logs(part):
    update = part(descend)

    def step(layers, x, y):
        layers, loss = update(layers, x, y)
        log.info("loss %.4f", float(loss))
        return layers

    return step, (mlp(), normal(64, 32), normal(64, 32, seed=1))


@program
def adam_with_metrics(part):
    optimizer = optax.adam(1e-3)

    @part
    def update(layers, state, x, y):
        loss, slopes = jax.value_and_grad(error)(layers, x, y)
        changes, state = optimizer.update(slopes, state)
        metrics = {"loss": loss, "norm": optax.tree.norm(slopes)}
        return optax.apply_updates(layers, changes), state, metrics

    def step(layers, state, x, y):
        layers, state, metrics = update(layers, state, x, y)
        return layers, state, {name: value.item() for name, value in metrics.items()}

    return step, (mlp(), optimizer.init(mlp()), normal(64, 32), normal(64, 32, seed=1))


@program
def bar_and_early_stopping(part):
    update = part(descend)

    def fit(layers, x, y):
        best, bad = math.inf, 0
        bar = tqdm(range(100), file=io.StringIO())
        for _ in bar:
            layers, loss = update(layers, x, y)
            loss = float(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if loss < best - 1e-3:
                best, bad = loss, 0
            else:
                bad += 1
            if bad == 5:
                break
        return layers

    return fit, (mlp(), normal(64, 32), normal(64, 32, seed=1))


@program
def minibatches_from_numpy(part):
    update, data = part(descend), np.asarray(normal(1024, 32))

    def epoch(layers):
        order, losses = np.random.default_rng(0).permutation(len(data)), []
        for start in range(0, len(data), 32):
            batch = data[order[start : start + 32]]
            layers, loss = update(layers, batch, -batch)
            losses.append(loss.item())
        return layers, np.mean(losses)

    return epoch, (mlp(),)


@program
def solver_that_prints(part):
    @part
    def iterate(a, x, r, p):
        ap = a @ p
        alpha = r @ r / (p @ ap)
        new = r - alpha * ap
        return x + alpha * p, new, new + (new @ new) / (r @ r) * p, jnp.linalg.norm(new)

    def solve(a, b):
        x, r, p, out = jnp.zeros_like(b), b, b, io.StringIO()
        for k in range(100):
            x, r, p, residual = iterate(a, x, r, p)
            print(f"{k}: {residual:.2e}", file=out)
            if residual < 1e-3:
                break
        return x

    a = normal(128, 128)
    return solve, (a @ a.T / 128 + jnp.eye(128) / 10, normal(128))


@program
def prints_once_converged(part):
    @part
    def sweep(u):
        new = u.at[1:-1].set((u[2:] + u[:-2]) / 2)
        return new, jnp.isnan(new).any(), jnp.abs(new - u).max()

    def relax(u):
        out = io.StringIO()
        for k in range(2000):
            u, is_bad, change = sweep(u)
            if is_bad:
                raise FloatingPointError(f"diverged after {k} sweeps")
            if change < 2e-3:
                print("converged after", k, file=out)
                break
        return u

    return relax, (jnp.zeros(64).at[0].set(1),)


@program
def scipy_between_arrays(part):
    @part
    def distances(a, b):
        return jnp.sqrt(((a[:, None] - b) ** 2).sum(-1))

    @part
    def cost(a, b, rows, columns):
        return jnp.abs(a[rows] - b[columns]).mean() + jnp.tanh(a).std()

    def match(a, b):
        rows, columns = scipy.optimize.linear_sum_assignment(distances(a, b))
        return cost(a, b, rows, columns)

    return match, (normal(32, 8), normal(32, 8, seed=1))


@program
def scipy_minimize(part):
    def loss(w, x, y):
        return jnp.mean(jnp.logaddexp(0, -y * (x @ w))) + 1e-3 * w @ w

    both = part(jax.value_and_grad(loss))

    def fit(x, y):
        def objective(w):
            value, slope = both(w, x, y)
            return float(value), np.asarray(slope, float)

        options = {"maxiter": 15, "ftol": 0, "gtol": 0}
        start = np.zeros(x.shape[1])
        return scipy.optimize.minimize(objective, start, (), "L-BFGS-B", True, options=options).x

    x = normal(256, 16)
    return fit, (x, jnp.sign(x @ normal(16, seed=1)))


@program
def scipy_solve_ivp(part):
    @part
    def kuramoto(t, angles):
        return 1 + jnp.sin(angles - angles[:, None]).mean(1) * (1 + jnp.cos(t) / 2)

    def simulate(start):
        return scipy.integrate.solve_ivp(kuramoto, (0, 10), start, max_step=0.5).y[:, -1]

    return simulate, (np.linspace(0, 3, 32),)


@program
def metropolis(part):
    @part
    def density(theta, x):
        return -0.5 * jnp.sum((x - theta) ** 2) - 0.5 * theta @ theta

    def sample(x):
        rng, theta, chain = np.random.default_rng(0), jnp.zeros(4), []
        current = density(theta, x)
        for _ in range(500):
            proposal = theta + 0.1 * rng.normal(size=4)
            proposed = density(proposal, x)
            if np.log(rng.uniform()) < proposed - current:
                theta, current = proposal, proposed
            chain.append(theta)
        return np.mean(chain, 0)

    return sample, (normal(50, 4),)


@program
def simulation_with_frames(part):
    @part
    def advance(u):
        around = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        return u + 0.2 * (around - 4 * u) + 0.01 * u * (1 - u * u)

    def simulate(u):
        file = io.BytesIO()
        for step in range(200):
            u = advance(u)
            if step % 20 == 0:
                np.save(file, np.asarray(u))
        return u, file.tell()

    return simulate, (normal(64, 64),)


@program
def method_with_a_timer(part):
    @part
    def assign(centres, x):
        nearest = jax.nn.one_hot(((x[:, None] - centres) ** 2).sum(-1).argmin(1), len(centres))
        new = nearest.T @ x / jnp.maximum(nearest.sum(0), 1)[:, None]
        return new, jnp.abs(new - centres).max()

    class KMeans:
        def report(self, shift):
            self.last = time.perf_counter(), shift.item()

        def fit(self, x):
            centres = x[:8]
            for _ in range(20):
                centres, shift = assign(centres, x)
                self.report(shift)
            return centres

    return KMeans().fit, (normal(512, 4),)


@program
def decoding_to_text(part):
    @part
    def next_token(layers, state, token):
        state = state.at[token].add(1.0)
        for w, b in layers:
            state = jnp.tanh(state @ w + b)
        return state, state.argmax()

    def generate(layers):
        state, token, text = jnp.zeros(32), 0, ""
        for _ in range(64):
            state, best = next_token(layers, state, token)
            token = int(best)
            text += chr(97 + token)
        return text

    return generate, (mlp(),)
