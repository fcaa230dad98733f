"""What JAX's own persistent cache keeps, in our local directory and within its size limit."""

import threading

from specjit._cache.store import entries, location, tiers
from specjit._ground.jax_api import cluster
from specjit._ground.objects.fingerprint import digest
from specjit._ground.observe import timeline


class SmallPrograms(threading.local):
    _seconds = 0.0

    def get(self, key: str) -> bytes | None:
        try:
            entry = tiers.at(location.current()).read_unshared(_name(key))
        except OSError:
            return None
        timeline.expect_load(entry.header["seconds"])
        return bytes(entry.payload)

    def expect(self, seconds: float) -> None:
        self._seconds = seconds

    def put(self, key: str, value: bytes) -> None:
        header = {"seconds": self._seconds}
        tiers.at(location.current()).write_unshared(_name(key), header, value)


def _name(key: str) -> str:
    return f"jax/{digest(key)}.sjx"


_place = SmallPrograms()


def place() -> SmallPrograms | None:
    """None with a key, which promises that only what the key has signed is run."""
    return None if entries.signer() or cluster.is_job() else _place
