"""pip: diffrax. One solve of an ODE."""

import diffrax
import jax.numpy as jnp

RATE = 1.2  # EDIT -> RATE = 1.4


def predator_prey(t, y, rates):
    (prey, predators), (a, b, d) = y, rates
    return jnp.stack([a * prey - b * prey * predators, d * prey * predators - RATE * predators])


solution = diffrax.diffeqsolve(
    diffrax.ODETerm(predator_prey),
    diffrax.Kvaerno5(),
    t0=0.0,
    t1=10.0,
    dt0=0.1,
    y0=jnp.array([4.0, 2.0]),
    args=jnp.array([1.0, 0.4, 0.3]),
    saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 5)),
    stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
)
print(solution.ys.tolist(), solution.result == diffrax.RESULTS.successful)
