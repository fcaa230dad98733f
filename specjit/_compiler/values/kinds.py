"""Whether a program that was traced for one kind of leaf, NumPy's or JAX's, is right for another.

So a step count that starts as `0` and comes back as an array is traced once, and `precompile`
serves both kinds.
"""

import enum
from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from specjit._ground.signatures.signature import Hosts, Signature


class Use(enum.Enum):
    """How a trace ran an operation whose operands may all be on the host."""

    ON_HOST = "as Python or NumPy does"
    IN_JAX = "as JAX does"
    ALIKE = "in a way that is right for NumPy's arrays and for JAX's"


@dataclass(frozen=True)
class Kinds:
    hosts: Hosts = ()
    """Those of the call that was traced."""
    watched: frozenset[int] = frozenset()
    """The leaves whose uses are all known."""
    uses: frozenset[tuple[frozenset[int], Use]] = frozenset()
    """Each with the leaves behind its operands."""

    def changed_in(self, signature: Signature) -> Set[int] | None:
        """The leaves that are of another kind there. None if the program is then wrong."""
        old, new = dict(self.hosts), dict(signature.hosts)
        changed = {at for at in {*old, *new} if old.get(at) != new.get(at)}
        classes = (new[at][0] for at in changed if at in new)
        is_subclass = any(issubclass(cls, np.ndarray) and cls is not np.ndarray for cls in classes)
        if is_subclass or not changed <= self.watched:
            return None
        for leaves, use in self.uses:
            if changed.isdisjoint(leaves):
                continue
            has_array = any(at not in new and at < len(signature.leaves) for at in leaves)
            is_same_dtype = all(
                new.get(at) == (np.ndarray, signature.leaves[at].dtype) and at not in old
                for at in changed & leaves
            )
            if use is Use.ON_HOST or not (has_array or (use is Use.ALIKE and is_same_dtype)):
                return None
        return changed
