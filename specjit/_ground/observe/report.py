"""The timeline and its costs as one HTML page. All that comes from the program is escaped."""

import importlib.resources
import json
import linecache
import os
import string
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from specjit._ground.observe import sharing
from specjit._ground.observe.costs import KINDS, MAX_SPANS, Build, Cost, Span, by_function

_FUNCTIONS, _BUILDS, _OPERATIONS, _CHARACTERS = 500, 30, 12, 600
"""How many are shown."""
_HEADINGS = "Tracing", "Lowering", "Compiling", "Loading"


def _text(value: str) -> str:
    return escape(value if len(value) <= _CHARACTERS else f"{value[:_CHARACTERS]}…")


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 0.9995 else f"{seconds * 1e3:.0f} ms"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _tiles(total: Cost) -> str:
    tiles = [
        (kind, heading, total.seconds[kind], _counted(total.counts[kind], "time"))
        for kind, heading in zip(KINDS, _HEADINGS, strict=True)
    ]
    tiles.append(("saved", "Saved by loading", max(total.saved, 0), "against no cache at all"))
    return "".join(
        f'<div class="tile {kind}"><span>{heading}</span><b>{_time(seconds)}</b>'
        f"<small>{note}</small></div>"
        for kind, heading, seconds, note in tiles
    )


def _build(build: Build, seconds: float) -> str:
    def shown(text: str) -> str:
        return _text(sharing.without_strings(text, build.keys))

    cure = f'<p class="cure">{shown(build.cure)}</p>' if build.cure else ""
    cure += f'<p class="cure">{shown(why.cure)}</p>' if (why := build.traced_because) else ""
    outcome = f'<p class="note">{shown(build.outcome)}</p>' if build.outcome else ""
    reason = f"<code>{_text(build.shared_reason)}</code>"
    return f"<li><span>{_time(seconds)}</span><div>{reason}{outcome}{cure}</div></li>"


def _details(cost: Cost, is_open: bool) -> str:
    if cost.operations:
        common = cost.operations.most_common(_OPERATIONS)
        names = ", ".join(f"{_text(name)} ({count:,})" for name, count in common)
        repeats = common[0][1] > 3 and cost.counts["compile"] > 3
        cure = (
            '<p class="cure">These compile once for each shape. If yours vary, fix them, as with '
            "jnp.where in place of a boolean mask, or do this step in NumPy.</p>"
        )
        names += ", …" if len(cost.operations) > _OPERATIONS else ""
        return f'<p class="note">{names}</p>{cure if repeats else ""}'
    if not (builds := list(cost.builds.items())):
        return '<p class="note">It was compiled ahead of time, or under grad, vmap or a check.</p>'
    recompiles = sum(bool(build.cure) for build, _ in builds)
    items = "".join(_build(*each) for each in builds[:_BUILDS])
    more = (
        f'<li class="note">and {len(builds) - _BUILDS:,} more</li>' if len(builds) > _BUILDS else ""
    )
    title = _counted(recompiles, "recompile") if recompiles else "Details"
    return (
        f"<details{' open' if is_open and len(builds) <= 5 else ''}><summary>{title}</summary>"
        f"<ol>{items}{more}</ol></details>"
    )


def _row(number: int, cost: Cost, most: float) -> str:
    name, file, line = cost.function
    bar = "".join(
        f'<i class="{kind}" style="width:{100 * max(cost.seconds[kind], 0) / most:.1f}%"></i>'
        for kind in KINDS
    )
    source = _text(sharing.without_quotes(_source(file, line)))
    cells = [_time(cost.seconds[kind]) if cost.counts[kind] else "" for kind in KINDS]
    cells += [f"{cost.counts['compile']:,}", f"{cost.counts['load']:,}"]
    return (
        f'<tr id="f{number}"><td><b>{_text(name)}</b> <span class="note">{_text(cost.place)}</span>'
        f"<pre>{source}</pre>{_details(cost, number < 3)}</td>"
        f'<td><b>{_time(cost.total)}</b><div class="bar">{bar}</div></td>'
        f"{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
    )


def _source(file: str, line: int) -> str:
    """A function's first line is its decorator's, so this goes on to the `def`."""
    lines = [linecache.getline(file, number).strip() for number in range(line, line + 12)]
    is_decorated = lines[0].startswith("@")
    return next((each for each in lines if is_decorated and each.startswith("def ")), lines[0])


def _timeline(spans: Sequence[Span], costs: Sequence[Cost]) -> str:
    numbers = {cost.function: number for number, cost in enumerate(costs)}
    origin = min((span.start for span in spans), default=0)
    data = {
        "functions": [f"{cost.function.name[:200]} ({cost.place})" for cost in costs],
        "spans": [
            [KINDS.index(kind), round(start - origin, 5), round(end - start, 5), numbers[function]]
            for kind, start, end, _, function, *_ in spans
        ],
    }
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def page(spans: Sequence[Span], title: str) -> str:
    costs, total = by_function(spans)
    most = max(costs[0].total if costs else 0, 1e-9)
    is_cut = len(costs) > _FUNCTIONS
    notes = [f"The costliest {_FUNCTIONS} of {len(costs):,} are shown."] if is_cut else []
    notes += [f"Only the last {MAX_SPANS:,} events were kept."] if len(spans) == MAX_SPANS else []
    notes += ["Nothing was traced, compiled or loaded."] if not spans else []
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return string.Template(template).substitute(
        title=_text(title),
        total=_time(total.total),
        tiles=_tiles(total),
        rows="\n".join(_row(number, cost, most) for number, cost in enumerate(costs[:_FUNCTIONS])),
        notes=" ".join(notes),
        timeline=_timeline(spans, costs),
    )


def write(spans: Sequence[Span], path: Path) -> None:
    title = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0].endswith(".py") else "Python"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page(spans, title), "utf-8", "backslashreplace")
