"""Every reason why a call misses, falls back, or is not converted, padded or stored.

`docs/reasons.md` is generated from this table. Code tells causes apart by `reason`, never by text.
"""

import enum


class Cause(str):
    """The explanation of a reason, with the details of one occasion filled in."""

    reason: "Reason"
    cure: str

    def with_cure(self) -> str:
        """The cure goes after the first line, since further lines quote the user's code."""
        first, newline, rest = self.partition("\n")
        return f"{first}. {self.cure}{newline}{rest}"


class Reason(enum.Enum):
    """Each has an explanation and a cure. Call one with its `{details}` to get a `Cause`."""

    def __init__(self, explanation: str, cure: str) -> None:
        self.explanation, self.cure = explanation, cure

    def __call__(self, **details: object) -> Cause:
        cause = Cause(self.explanation.format(**details))
        cause.reason, cause.cure = self, self.cure.format(**details)
        return cause

    # ---- Why a call misses ----

    # ---- Why a call runs eagerly ----

    # ---- Why a loop or a branch is not converted ----

    # ---- Why a length is not padded ----

    # ---- Why a trace cannot be skipped in a later process ----

    # ---- Why a program is not stored or not loaded ----
