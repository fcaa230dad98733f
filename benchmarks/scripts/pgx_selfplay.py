"""pip: pgx. A batch of random games of Othello."""

import jax
import jax.numpy as jnp
import pgx

GAMES = 16  # EDIT -> GAMES = 12
game = pgx.make("othello")
start, move = jax.jit(jax.vmap(game.init)), jax.jit(jax.vmap(game.step))
key = jax.random.PRNGKey(0)
state, scores = start(jax.random.split(key, GAMES)), 0
while not (state.terminated | state.truncated).all():
    key, choice = jax.random.split(key)
    state = move(state, jax.random.categorical(choice, jnp.log(state.legal_action_mask)))
    scores += state.rewards
print("RESULT", scores[:, 0].tolist())
