"""pip: ott-jax. Moves a point cloud down the gradient of its transport cost to another."""

import jax
import numpy as np
from ott.geometry import pointcloud
from ott.solvers import linear

EPSILON = 0.1  # EDIT -> EPSILON = 0.2
first, second = jax.random.split(jax.random.key(0))
source, target = jax.random.normal(first, (40, 2)), jax.random.uniform(second, (50, 2)) + 1


def cost(points):
    solution = linear.solve(pointcloud.PointCloud(points, target, epsilon=EPSILON))
    return solution.reg_ot_cost, solution


gradient = jax.jit(jax.value_and_grad(cost, has_aux=True))
for _ in range(20):
    (value, solution), slope = gradient(source)
    source -= 4 * slope
print("RESULT", float(value), bool(solution.converged), np.asarray(solution.matrix).argmax(1))
