"""The native kernels that JAX sets up only as it traces or lowers a program that calls them."""

import importlib

from specjit._ground.jax_api.features import PERSISTENCE

_lapack = PERSISTENCE.need(".lib:lapack._lapack")
_gpu_solver = PERSISTENCE.need(".lib:gpu_solver")
PERSISTENCE.need(".lib:gpu_solver.initialize_hybrid_kernels")


def prepare(code: bytes) -> None:
    """Set up those that stored machine code names. Without that, its first run may segfault."""
    if b"lapack_" in code:
        _lapack.initialize()
    if b"hybrid_" in code:  # On a GPU, `eig` and a pivoted `qr` call LAPACK through these.
        _gpu_solver.initialize_hybrid_kernels()
    # These register their kernels on import, which the function may do only when it is traced.
    if b"cpu_csr_sparse" in code:
        importlib.import_module("jax.experimental.sparse")
    if b"mosaic_gpu_v" in code:
        importlib.import_module("jax.experimental.mosaic.gpu")
