"""A step in the usual idiom of each library, with its arguments."""

import os

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
features = rng.normal(size=(32, 16)).astype("float32")
labels = rng.integers(0, 4, 32, np.int32)


def diffrax_gradient():
    import diffrax

    def predator_prey(t, y, rates):
        prey, predators = y
        a, b, c, d = rates
        return jnp.stack([a * prey - b * prey * predators, d * prey * predators - c * predators])

    def loss(rates, start):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(predator_prey),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=start,
            args=rates,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
        )
        return jnp.mean(solution.ys**2)

    return jax.grad(loss), (np.float32([1.0, 0.4, 1.2, 0.3]), np.float32([4.0, 2.0]))


def transformer_step():
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(256, 64)(tokens)
            for _ in range(4):
                x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
                x += nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))
            return nn.Dense(256)(nn.LayerNorm()(x))

    def step(state, tokens):
        def loss_fn(params):
            logits = state.apply_fn(params, tokens[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss

    rng, model = np.random.default_rng(0), Transformer()
    tokens = rng.integers(0, 256, (8, 33), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :-1])
    params = jax.tree.map(lambda s: jnp.asarray(rng.normal(0, 0.02, s.shape), s.dtype), shapes)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
    return step, (state, tokens)


def keras_model():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, activation="relu"), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.1), keras.layers.Dense(32, activation="gelu")]
    layers += [keras.layers.LayerNormalization(), keras.layers.Dense(4)]
    return keras, keras.Sequential([keras.Input((16,)), *layers])


def keras_step():
    keras, model = keras_model()
    loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(1e-3)
    optimizer.build(model.trainable_variables)

    def loss_and_updates(trainable, others, x, y):
        logits, others = model.stateless_call(trainable, others, x, training=True)
        return loss_fn(y, logits), others

    grad_fn = jax.value_and_grad(loss_and_updates, has_aux=True)

    def step(state, batch):
        trainable, others, slots = state
        (loss, others), grads = grad_fn(trainable, others, *batch)
        trainable, slots = optimizer.stateless_apply(slots, grads, trainable)
        return loss, (trainable, others, slots)

    state = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    return step, (tuple([v.value for v in part] for part in state), (features, labels))


def numpyro_update():
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model(x, y):
        scale = numpyro.sample("scale", dist.HalfCauchy(1.0))
        weights = numpyro.sample("weights", dist.Normal(0, scale).expand([16, 4]).to_event(2))
        with numpyro.plate("data", len(x)):
            numpyro.sample("y", dist.Categorical(logits=x @ weights), obs=y)

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    return svi.update, (svi.init(jax.random.key(0), features, labels), features, labels)


def optimistix_fit():
    import optimistix

    def residuals(params, data):
        x, y = data
        return params[0] * jnp.exp(params[1] * x) + params[2] - y

    solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)

    def fit(start, data):
        return optimistix.least_squares(residuals, solver, start, data).value

    x = np.linspace(0, 1, 50, dtype="float32")
    return fit, (np.float32([1, 0, 0]), (x, 2 * np.exp(-1.5 * x) + 0.5))


def equinox_step():
    import equinox as eqx
    import optax

    model, tx = eqx.nn.MLP(16, 4, 32, 3, key=jax.random.key(0)), optax.adam(1e-3)
    params, static = eqx.partition(model, eqx.is_array)

    def loss_fn(model, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(x), y).mean()

    def step(params, state, x, y):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(eqx.combine(params, static), x, y)
        updates, state = tx.update(grads, state)
        return eqx.apply_updates(params, updates), state, loss

    return step, (params, tx.init(params), features, labels)


def nnx_step():
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.relu
    model = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, 4, rngs=rngs))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

    def loss_fn(model, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    def step(state, x, y):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(loss_fn)(model, x, y)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer), nnx.Param), loss

    return step, (state, features, labels)


def blackjax_chain():
    import blackjax

    def log_density(weights):
        return -0.5 * jnp.sum((features @ weights - labels) ** 2) - 0.5 * jnp.sum(weights**2)

    nuts = blackjax.nuts(log_density, 0.05, jnp.ones(16))

    def sample(key, state):
        def transition(state, key):
            state, _ = nuts.step(key, state)
            return state, state.position

        return jax.lax.scan(transition, state, jax.random.split(key, 10))

    return sample, (jax.random.PRNGKey(0), nuts.init(jnp.zeros(16)))


WORKLOADS = {
    "diffrax": diffrax_gradient,
    "transformer": transformer_step,
    "keras": keras_step,
    "numpyro": numpyro_update,
    "optimistix": optimistix_fit,
    "equinox": equinox_step,
    "nnx": nnx_step,
    "blackjax": blackjax_chain,
}
