"""pip: evosax. CMA-ES on the Rosenbrock function, as one top-level scan."""

import jax
import jax.numpy as jnp
from evosax.algorithms import CMA_ES

STEEPNESS = 100  # EDIT -> STEEPNESS = 50
strategy = CMA_ES(population_size=32, solution=jnp.zeros(8))
settings = strategy.default_params
state = strategy.init(jax.random.key(0), jnp.zeros(8), settings)


def rosenbrock(x):
    return jnp.sum(STEEPNESS * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def generation(state, key):
    asking, telling = jax.random.split(key)
    population, state = strategy.ask(asking, state, settings)
    return strategy.tell(telling, population, jax.vmap(rosenbrock)(population), state, settings)


state, metrics = jax.lax.scan(generation, state, jax.random.split(jax.random.key(1), 60))
print("RESULT", float(metrics["best_fitness"][-1]), state.mean.tolist())
