"""pip: flowjax. Fits a spline flow to a bent Gaussian."""

import jax
import jax.numpy as jnp
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import Normal
from flowjax.flows import masked_autoregressive_flow
from flowjax.train import fit_to_data

BEND = 0.5  # EDIT -> BEND = 0.8
drawing, building, fitting = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(drawing, (500, 2))
x = x.at[:, 1].add(BEND * x[:, 0] ** 2)
spline = RationalQuadraticSpline(knots=6, interval=4)
flow = masked_autoregressive_flow(
    building, base_dist=Normal(jnp.zeros(2)), transformer=spline, flow_layers=3
)
flow, losses = fit_to_data(fitting, flow, x, max_epochs=4, batch_size=50, show_progress=False)
print("RESULT", losses["val"], flow.log_prob(x[:3]).tolist())
