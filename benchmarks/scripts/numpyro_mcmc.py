"""pip: numpyro. A regression, sampled with NUTS."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

RATE = 1.2  # EDIT -> RATE = 1.4


def model(x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    noise = numpyro.sample("noise", dist.Exponential(RATE))
    numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


x, errors = np.random.default_rng(0).normal(size=(2, 50)).astype("float32")
mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
mcmc.run(jax.random.key(0), x, 2 * x + errors)
print({name: draws[-3:].tolist() for name, draws in mcmc.get_samples().items()})
