"""What the report, which people pass around, may say of a program's values.

A string is shown only if it is itself an argument. Of any other, and of all that might hold one,
the report says only that it changed. A key in a path is shown if the function's code spells it.
"""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from specjit._ground.observe.differences import Description, Part, change_text, summary

if TYPE_CHECKING:  # The first process of a job writes the report, and may never import JAX.
    from specjit._ground.observe.events import Miss

HIDDEN = "…"
# To the end of the line if it was cut short. A quote after a letter is an apostrophe.
_QUOTED = r"""(?:\b[bfrBFR]{1,2}|(?<!\w))(?:'(?:[^'\\\n]|\\.)*'?|"(?:[^"\\\n]|\\.)*"?)"""
_KEY_OR_QUOTED = re.compile(rf"(?<=[\w\])])\[(?:{_QUOTED}|[^]])*\]?|{_QUOTED}")
_INDICES = re.compile(r"\[[-\d,. ]*\]|\[<flat index \d+>\]")
_PLAIN_SETTING = re.compile(r"None|True|False|[-\d,() ]*")


def without_quotes(source: str) -> str:
    return re.sub(_QUOTED, HIDDEN, source)


def without_strings(text: str, keys: Collection[str]) -> str:
    """For text of our own, in which data comes only as a `repr`, or as a key in a path."""

    def hide(match: re.Match[str]) -> str:
        if not match[0].startswith("["):
            return HIDDEN
        return match[0] if match[0] in keys or _INDICES.fullmatch(match[0]) else f"[{HIDDEN}]"

    return _KEY_OR_QUOTED.sub(hide, text)


def _may_show(name: str, part: Part) -> bool:
    if part.kind == "array" or name == "transformation":
        return True
    if part.kind == "setting":
        return bool(_PLAIN_SETTING.fullmatch(part.text))
    if part.kind == "literal" and name.isidentifier() and part.text[0] in "'\"":
        return True
    # A tree's text is made by the user's own `repr`s, and a digest can be searched for.
    return part.kind in ("literal", "fact") and not re.search("['\"#]", part.text)


def _change(name: str, old: Description, new: Description, keys: Collection[str]) -> str:
    shown = without_strings(name, keys)
    if not all(_may_show(name, side[name]) for side in (old, new) if name in side):
        return f"{shown} changed"
    return shown + change_text(name, old, new).removeprefix(name)


def reason_for(miss: "Miss", keys: Collection[str]) -> str:
    """In place of the miss's own."""
    if miss.changed:
        texts = [_change(name, miss.nearest, miss.description, keys) for name in miss.changed[:4]]
        more = len(miss.changed) - len(texts)
        return "; ".join([*texts, f"and {more} more"] if more else texts)
    if not miss.description or miss.nearest:
        return without_strings(miss.reason, keys)
    arguments = summary(
        miss.description,
        lambda name, part: (
            f"{without_strings(name, keys)}: {part.text if _may_show(name, part) else HIDDEN}"
        ),
    )
    return f"{arguments} had been evicted" if miss.was_evicted else f"first call {arguments}"
