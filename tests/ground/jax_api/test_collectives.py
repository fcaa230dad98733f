"""What keeping a job's ranks in step assumes, on several devices of one process."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjit._ground.jax_api import cluster

pytestmark = pytest.mark.cpu


def test_a_programs_text_shows_its_collectives(monkeypatch):
    monkeypatch.setattr(cluster, "ranks_of", lambda devices: (0, 1))
    rows = NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d"))
    x = jax.device_put(np.ones(8, "float32"), rows)
    for function, count in (lambda x: x + 1, 0), (lambda x: x.sum(), 4), (lambda x: x[::-1], 4):
        assert len(cluster.communicating_devices(jax.jit(function).lower(x).compile())) == count


def test_gathering_works_inside_a_trace_and_under_any_setting():
    def traced(x):
        assert cluster.gather(tuple(jax.devices()[1:]), -7) == {0: -7}
        return x

    with jax.set_mesh(Mesh(np.array(jax.devices()), "d")), jax.transfer_guard("disallow"):
        jax.eval_shape(traced, 1.0)
    with cluster._sharing_binaries(True):
        assert jax.config.jax_share_binary_between_hosts
