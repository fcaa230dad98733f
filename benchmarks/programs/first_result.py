"""Prints the seconds from a function's first call to its result, in this new process."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import serialize_executable
from workloads import WORKLOADS

import specjit


def flat(function, arguments):
    """By hand, the trees are the user's problem: store a program from leaves to leaves."""
    tree = jax.tree.structure(arguments)
    return jax.jit(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))


def exported(*arguments):
    leaves = jax.tree.leaves(arguments)
    if not stored.exists():
        stored.write_bytes(jax.export.export(flat(function, arguments))(*leaves).serialize())
    return jax.export.deserialize(bytearray(stored.read_bytes())).call(*leaves)


def serialized(*arguments):
    leaves = jax.tree.leaves(arguments)
    if not stored.exists():
        compiled = flat(function, arguments).lower(*leaves).compile()
        stored.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    return serialize_executable.deserialize_and_load(*pickle.loads(stored.read_bytes()))(*leaves)


workload, mode = sys.argv[1:]
function, arguments = WORKLOADS[workload]()
stored = Path(os.environ["SPECJIT_CACHE_DIR"]).with_suffix(f".{mode}")
compiled = {
    "specjit": specjit.specialize(function, persist=True),
    "memory": specjit.specialize(function),
    "jit": jax.jit(function),
    "export": exported,
    "serialize": serialized,
}[mode]
jax.block_until_ready(jax.device_put(arguments))
started = time.perf_counter()
result = jax.block_until_ready(compiled(*arguments))
seconds = time.perf_counter() - started
numbers = (leaf for leaf in jax.tree.leaves(result) if isinstance(leaf.dtype, np.dtype))
checksum = float(sum(np.abs(leaf).sum() for leaf in numbers))
outcome = {"seconds": seconds, "checksum": checksum, "loaded": specjit.stats().disk_hits}
print(json.dumps(outcome | {"skipped": "loaded from the store" in specjit.explain()}))
