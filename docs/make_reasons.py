"""Writes reasons.md from the table in the package. Run it after you change that table."""

import inspect
import re
from pathlib import Path

from specjit._ground.reasons import Reason

INTRODUCTION = """\
# Reasons

Warnings, `explain`, events and the report all draw on this table. Search it for a few words of a
message. A part in braces stands for a name, a place or a value in your program.

<!-- make_reasons.py writes this page. Change specjit/_ground/reasons.py, and run that. -->"""
COLUMNS = "| Name | Explanation | Cure |\n|---|---|---|"


def page() -> str:
    lines = [INTRODUCTION]
    table = inspect.getsource(Reason)
    for heading, name in re.findall(r"^    (?:# -+ (.*?) -+|([A-Z_]+) = .*)$", table, re.MULTILINE):
        if heading:
            lines.append(f"\n## {heading}\n\n{COLUMNS}")
        else:
            cure = re.sub(r"(?<!`)\b__\w+__\b", r"`\g<0>`", Reason[name].cure)
            lines.append(f"| `{name}` | {Reason[name].explanation} | {cure} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reasons.md").write_text(page(), "utf-8")
