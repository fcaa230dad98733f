"""pip: optimistix. A least-squares fit."""

import jax.numpy as jnp
import optimistix as optx

RATE = 1.2  # EDIT -> RATE = 1.4


def residuals(parameters, data):
    (height, decay), (t, y) = parameters, data
    return height * jnp.exp(-RATE * decay * t) - y


t = jnp.linspace(0, 2, 50)
solver = optx.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
solution = optx.least_squares(residuals, solver, jnp.ones(2), (t, 3 * jnp.exp(-0.7 * t)))
print(solution.value.tolist(), solution.result == optx.RESULTS.successful)
