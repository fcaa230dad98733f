"""pip: mujoco-mjx. A batch of two-link arms and balls, stepped with MJX."""

import hashlib

import jax
import mujoco
import numpy as np
from mujoco import mjx

GRAVITY = -9.81  # EDIT -> GRAVITY = -3.7
XML = f"""<mujoco>
<option timestep="0.004" gravity="0 0 {GRAVITY}" iterations="4" ls_iterations="4"/>
<worldbody><geom type="plane" size="3 3 .1"/>
<body pos="0 0 .6"><joint name="a" axis="0 1 0"/>
<geom type="capsule" fromto="0 0 0 .3 0 0" size=".03"/>
<body pos=".3 0 0"><joint name="b" axis="0 1 0" range="-90 90"/>
<geom type="capsule" fromto="0 0 0 .3 0 0" size=".03"/></body></body>
<body pos=".1 0 .2"><freejoint/><geom type="sphere" size=".08"/></body></worldbody>
<actuator><motor joint="a"/><motor joint="b"/></actuator></mujoco>"""
host = mujoco.MjModel.from_xml_string(XML)
model = mjx.put_model(host)
data = mjx.make_data(host)
batch = jax.vmap(lambda k: data.replace(ctrl=jax.random.normal(k, (2,))))(
    jax.random.split(jax.random.key(0), 4)
)
step = jax.jit(jax.vmap(mjx.step, in_axes=(None, 0)))
for _ in range(60):
    batch = step(model, batch)
print(
    "RESULT",
    hashlib.sha1(np.asarray(batch.qpos).tobytes()).hexdigest()[:12],
    float(batch.qpos.sum()),
)
