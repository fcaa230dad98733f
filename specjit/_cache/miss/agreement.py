"""Lets the ranks that run one program all load it, or none.

A trace can run collectives, as when it evaluates a guard, and so can a compile, as when it tunes
kernels. A rank that loaded would never join them.
"""

import collections
import itertools
import json
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.stages import Lowered

from specjit._ground.jax_api import cluster, serialization
from specjit._ground.objects.fingerprint import digest
from specjit._ground.signatures.signature import Call

WAIT_SECONDS = 60.0
_rounds: collections.defaultdict[str, Iterator[int]] = collections.defaultdict(itertools.count)
settled: set[str] = set()
"""The machine code that the ranks have had. One that lowers it again may be the only one to."""


def topic_of(step: str, function: str, call: Call) -> str:
    """The same on every rank, whatever literals each has."""
    arrays = (call.signature.leaves[i] for i in call.array_positions())
    return digest(step, function, [getattr(kind, "shape", ()) for kind in arrays])


def open_ballot(topic: str, ranks: Sequence[int]) -> str:
    """Ranks make their calls in one order, so each gives this one the same name."""
    topic = digest(topic, ranks)
    return f"{topic}/{next(_rounds[topic])}"


def held_by_all(ballot: str, ranks: Sequence[int], held: Collection[str]) -> set[str]:
    """A rank that holds nothing does not wait. If one never comes, the answer is nothing.

    The first answer that is written stands, so ranks agree even if one gives up as another arrives.
    """
    me, answer, common = jax.process_index(), f"{ballot}/answer", set(held)
    cluster.offer(f"{ballot}/{me}", json.dumps(sorted(held)).encode())
    if common and me == ranks[0]:
        deadline = time.monotonic() + WAIT_SECONDS
        for rank in itertools.takewhile(lambda _: common, ranks[1:]):
            theirs = cluster.wait_for(f"{ballot}/{rank}", deadline - time.monotonic())
            common.intersection_update(json.loads(theirs or b"[]"))
    elif common:
        cluster.wait_for(answer, WAIT_SECONDS)
        common.clear()
    cluster.offer(answer, json.dumps(sorted(common)).encode())
    if not held:
        return set()
    return set(held).intersection(json.loads(cluster.wait_for(answer, WAIT_SECONDS) or b"[]"))


class Sharing(NamedTuple):
    """`jax_share_binary_between_hosts`: the first rank compiles, and the others get its code."""

    key: str
    is_first: bool
    program: bytes
    """A digest. A rank that has lowered something else compiles for itself."""
    seconds: float

    def send(self, code: bytes) -> None:
        if self.is_first:
            cluster.offer(self.key, self.program + code)

    def receive(self) -> bytes | None:
        sent = None if self.is_first else cluster.wait_for(self.key, self.seconds)
        return sent[len(self.program) :] if sent and sent.startswith(self.program) else None


def sharing_for(ballot: str, ranks: Sequence[int], lowered: Lowered) -> Sharing | None:
    """JAX's own sharing gives an executable that cannot be stored, and on CPU never finds it."""
    if not jax.config.values["jax_share_binary_between_hosts"]:
        return None
    program = digest(serialization.program_text(lowered)[0]).encode()
    seconds = jax.config.values["jax_share_binary_between_hosts_timeout_ms"] / 1000
    return Sharing(f"{ballot}/code", jax.process_index() == ranks[0], program, seconds)
