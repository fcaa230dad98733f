"""Ray workers with empty local caches share one compile through an object store.

pip install ".[s3]" ray
python docs/examples/ray_workers.py s3://bucket/prefix
"""

import os
import sys
import tempfile

import jax.numpy as jnp
import numpy as np
import ray

import specjit


@specjit.specialize(persist=True)
def spectrum(samples):
    return jnp.linalg.eigvalsh(jnp.cov(samples, rowvar=False))


@ray.remote(max_calls=1)  # A new process for each task, as if on a new node.
def work(url, seed):
    with tempfile.TemporaryDirectory() as empty:
        os.environ["XDG_CACHE_HOME"] = empty
        specjit.set_cache_dir(url)
        largest = float(spectrum(np.random.default_rng(seed).normal(size=(500, 20)))[-1])
        specjit.set_cache_dir(None)  # Finishes the uploads. Ray may kill a worker at any time.
    return "compiled" if specjit.stats(spectrum).compiles else "loaded", largest


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    # The first goes alone: workers that all start cold would each compile.
    results = [ray.get(work.remote(sys.argv[1], 0))]
    results += ray.get([work.remote(sys.argv[1], seed) for seed in (1, 2, 3)])
    for number, (way, largest) in enumerate(results):
        print(f"Worker {number} {way} the program. The largest eigenvalue is {largest:.3f}.")
