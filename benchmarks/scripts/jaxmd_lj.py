"""pip: jax-md. A Lennard-Jones liquid with neighbour lists and a Nose-Hoover thermostat."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax_md import energy, simulate, space

KT = 0.8  # EDIT -> KT = 1.1
BOX = 9.6
R = jnp.asarray(np.stack(np.meshgrid(*[np.arange(8) * 1.2] * 2), -1).reshape(-1, 2), "float32")
displacement, shift = space.periodic(BOX)
neighbor_fn, energy_fn = energy.lennard_jones_neighbor_list(displacement, BOX)
init, apply = simulate.nvt_nose_hoover(energy_fn, shift, 2e-3, KT)
nbrs = neighbor_fn.allocate(R, extra_capacity=6)
state = init(jax.random.PRNGKey(0), R, neighbor=nbrs)


@jax.jit
def advance(state, nbrs):
    def body(_, c):
        state = apply(c[0], neighbor=c[1])
        return state, c[1].update(state.position)

    return jax.lax.fori_loop(0, 50, body, (state, nbrs))


for _ in range(4):
    state, nbrs = advance(state, nbrs)
print(
    "RESULT",
    hashlib.sha1(np.asarray(state.position).tobytes()).hexdigest()[:12],
    float(energy_fn(state.position, neighbor=nbrs)),
)
