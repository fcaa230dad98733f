"""Says why a call missed: its signature is new, or some fact no longer holds."""

import itertools
from collections.abc import Sequence

from specjit._cache.dispatch.lru import Entry
from specjit._ground.facts.facts import Failure
from specjit._ground.facts.sources import Source
from specjit._ground.observe import events
from specjit._ground.observe.differences import Description, Part
from specjit._ground.observe.history import History
from specjit._ground.signatures.describe import describe
from specjit._ground.signatures.signature import Call

_ENTRIES_COMPARED = 8


def _with_texts(description: Description, failures: Sequence[Failure], side: int) -> Description:
    parts = {}
    for failure in itertools.islice(failures, 20):
        path, texts = str(failure.source) or "the function", failure.texts()
        # Two objects of one type look alike.
        text = texts[side] if texts[0] != texts[1] else f"{'another ' * side}{texts[side]}"
        parts[path] = Part("fact", text, path)
    return description | parts


def diagnose(call: Call, entries: list[Entry], history: History) -> tuple[events.Miss, set[Source]]:
    """`entries` come latest first. Also gives the paths at which arrays have changed."""
    description, roots = describe(call), call.roots
    alike = [entry for entry in entries if entry.signature == call.signature][:_ENTRIES_COMPARED]
    compared = [[*entry.specialization.facts.failures(roots)] for entry in alike or entries[:1]]
    failures = min(compared, key=len, default=[])
    arrays = {failure.source for failure in failures if failure.is_new_array}
    if any(facts.hold(roots) for facts in history.evicted_facts(call.signature)):
        return history.after_eviction(description), arrays
    if not (alike and failures):
        cached = [
            {n: p for n, p in e.description.items() if p.kind != "fact"} for e in entries[:40]
        ]
        return history.diagnose(description, cached), arrays
    before, after = (_with_texts(description, failures, side) for side in (0, 1))
    return history.diagnose(after, [before]), arrays
