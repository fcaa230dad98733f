"""Compares two descriptions of a signature, for a person."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Part(NamedTuple):
    kind: str
    """One of "array", "literal", "tree", "setting" and "fact"."""
    text: str
    argument: str = ""
    shape: tuple[int, ...] = ()


Description = dict[str, Part]


TOP_LEVEL = "top level"
_SUMMARY_CHARACTERS = 160
_DETAILS = " (contents)", " (kind)"
"""Such a part is named only if nothing else about its argument differs."""


def _in_full(name: str, part: Part) -> str:
    return f"{name}: {part.text}"


def summary(
    description: Description,
    show: Callable[[str, Part], str] = _in_full,
    others: Sequence[Description] = (),
) -> str:
    """The arguments in one line. It leaves out some of those that are the same in the `others`."""
    names = [
        n for n, part in description.items() if n == part.argument and part.text != "(default)"
    ]
    shown = [show(name, description[name]) for name in names]
    ends = itertools.accumulate(map(len, shown[:6]))
    count = max(sum(end <= _SUMMARY_CHARACTERS for end in ends), 1)
    if len(shown) > count + 2:
        rest = names[count:-1]
        telling = [n for n in rest if any(each.get(n) != description[n] for each in others)][:3]
        kept = [show(name, description[name]) for name in telling]
        shown[count:-1] = [*kept, f"({len(rest) - len(kept)} more)"][: len(rest)]
    level = description["transformation"].text
    return f"({', '.join(shown)})" + (f" {level}" if level != TOP_LEVEL else "")


def differences(old: Description, new: Description) -> list[str]:
    """The names of the parts that changed, leaving out those that others explain."""
    changed = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    in_both = [name for name in changed if name in old and name in new]
    specific = {new[name].argument for name in in_both if not name.endswith(_DETAILS)}
    telling = [
        name for name in in_both if not (name.endswith(_DETAILS) and new[name].argument in specific)
    ]
    return telling or [name for name in changed if not name.endswith(" (kind)")]


def change_text(name: str, old: Description, new: Description) -> str:
    before, after = (side[name].text if name in side else "(absent)" for side in (old, new))
    if max(len(before), len(after)) > 160:  # Show where two long texts part.
        pairs = enumerate(zip(before, after, strict=False))
        start = max(0, next((i for i, (a, b) in pairs if a != b), 0) - 40)
        before, after = (f"...{text[start : start + 100]}..." for text in (before, after))
    return f"{name}: {before} -> {after}"
