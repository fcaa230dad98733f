"""`specjit list | show | prune | clear`. It reads headers and records, never an executable."""

import argparse
import collections
import dataclasses
import datetime
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from specjit._cache.cli import run
from specjit._cache.store import entries, eviction, index, location, signature_file, tiers
from specjit._cache.store.byte_store import ByteStore, DirectoryStore, Listed
from specjit._cache.store.location import PathOrUrl
from specjit._cache.store.object_store import ObjectStore, Patience, StoreError
from specjit._cache.store.signature_file import Record, Records
from specjit._ground.errors import CacheFileError, SpecjitError

T = TypeVar("T")
Item = dict[str, Any]
_SECONDS_FOR_A_REQUEST = 30
_WAYS = {"eager": "eager", "literals": "literals", "converts": "converted", "guarded": "guards"}


class _Target:
    """A cache directory or its URL, or a signature file on its own."""

    def __init__(self, place: PathOrUrl) -> None:
        self.place, self.name = place, signature_file.NAME
        self.store: ByteStore
        patience = Patience(_SECONDS_FOR_A_REQUEST, renews=True)
        if isinstance(place, Path):
            self.store, self.is_directory = DirectoryStore(place), place.is_dir()
        else:
            self.store = ObjectStore(place, patience)
            # An object store has no folders, and lists an object as if it were one that holds it.
            self.is_directory = [listed.name for listed in self.store.list("")] != [""]
        self.file = self.below(self.name) if self.is_directory else str(place)
        if not self.is_directory:
            self.store, self.name = location.open_file(place, patience)

    def below(self, name: str) -> str:
        return str(self.place / name) if isinstance(self.place, Path) else f"{self.place}/{name}"

    def executables(self) -> list[Listed]:
        return eviction.executables(self.store) if self.is_directory else []

    def manifests(self) -> dict[str, list[entries.Header]]:
        """By the name of their executable."""
        found = collections.defaultdict(list)
        for key in {listed.name.split("/")[1] for listed in self.store.list(index.FOLDER)}:
            for row in index.read(self.store, key).rows:
                header = row.unpack()
                found[header.get("code", "")].append(header)
        return found

    def records(self) -> Records:
        return self.on_file(signature_file.read, "skipping") or {}

    def on_file(self, action: Callable[[ByteStore, str], T], failing: str) -> T | None:
        """In a directory, a signature file that cannot be used does not stop the command."""
        try:
            return action(self.store, self.name)
        except CacheFileError as error:
            if not self.is_directory or isinstance(error, StoreError):
                raise
            print(f"specjit: {failing} {self.file}: {error}", file=sys.stderr)
            return None

    def items(self, details: bool) -> list[Item]:
        manifests = self.manifests() if self.is_directory else {}
        executables = [
            _executable(self, listed, manifests, details) for listed in self.executables()
        ]
        return executables + [_record(record) for record in self.records().values()]

    def evict(self, max_size: float, unused_since: float = 0) -> int:
        if not isinstance(self.place, Path):
            tiers.forget_uploads()
        return eviction.prune(self.store, max_size, unused_since)[0] if self.is_directory else 0


def _executable(
    target: _Target, listed: Listed, manifests: dict[str, list[entries.Header]], details: bool
) -> Item:
    name, size, used = listed
    size += sum(each["payload_size"] for each in manifests.get(name, ()))
    when = datetime.datetime.fromtimestamp(used).astimezone().isoformat(timespec="seconds")
    short = name[17:25] + name[50:54] if "-" in name else name[:12]  # Version 1 has three digests.
    item = {"kind": "executable", "id": short, "function": "?", "size": size}
    item |= {"last_used": when, "path": target.below(name)}
    try:
        if isinstance(target.place, Path):
            header = entries.decode(name, target.store.read(name)).header
        else:
            header = entries.read_header(target.store, name)
    except OSError as error:
        return item | {"problem": location.cause(error)}
    item |= {"function": header.get("function", "?"), "jax": header.get("jax", "?")}
    if details:
        users = manifests.get(name, [header])  # Version 1 has its manifest in its header.
        depends = (
            path for each in users for path in (*each.get("parts", ()), *each.get("reads", ()))
        )
        variables = (variable for each in users for variable in each.get("variables", ()))
        item |= {"depends_on": [*dict.fromkeys(depends)], "variables": [*dict.fromkeys(variables)]}
    return item


def _record(record: Record) -> Item:
    item = {"kind": "record", "id": record.code[:6] + record.signature[:6]}
    return item | dataclasses.asdict(record)


def _line(item: Item) -> str:
    if item["kind"] == "executable":
        detail = item.get("problem") or f"{item['size']:,} bytes, last used {item['last_used']}"
    else:
        ways = [word for field, word in _WAYS.items() if item[field]]
        detail = ", ".join(filter(None, [*ways, item["reason"]]))
    return f"{item['id']}  {item['kind']:<10}  {item['function']}  {detail}"


def _block(item: Item) -> str:
    def text(value: object) -> str:
        return "".join(f"\n  {x}" for x in value) if isinstance(value, list) else f" {value}"

    return "".join(f"{name}:{text(value)}\n" for name, value in item.items())


def _list(target: _Target, arguments: argparse.Namespace) -> tuple[object, str]:
    items = target.items(details=False)
    return items, "\n".join(map(_line, items)) or "Nothing is stored."


def _show(target: _Target, arguments: argparse.Namespace) -> tuple[object, str]:
    name, items = arguments.name, target.items(details=True)
    if name is not None:
        items = [item for item in items if name == item["function"] or item["id"].startswith(name)]
        if not items:
            raise SpecjitError(f"no function or id is {name!r}; `specjit list` has them")
    return items, "\n".join(map(_block, items)) or "Nothing is stored."


def _removed(executables: int, records: int) -> tuple[object, str]:
    counts = {"removed_executables": executables, "removed_records": records}
    return counts, f"Removed {executables} executables and {records} records."


def _prune(target: _Target, arguments: argparse.Namespace) -> tuple[object, str]:
    removed = 0
    if target.is_directory:
        for name, _, _ in target.executables():
            try:
                entries.decode(name, target.store.read(name))
            except entries.DamagedEntryError:
                target.store.delete(name)
                removed += 1
            except OSError:  # Another version's or another key's, or just removed.
                pass
        default = location.max_size() if isinstance(target.place, Path) else math.inf
        limit = default if arguments.max_size is None else arguments.max_size
        since = 0 if arguments.older_than is None else time.time() - arguments.older_than * 86400
        removed += target.evict(limit, since)

    def current(records: Records) -> Records:
        latest = {record.function: record.code for record in records.values()}
        return {key: r for key, r in records.items() if r.code == latest[r.function]}

    before = target.records()
    is_tidy = len(current(before)) == len(before)
    after = len(before) if is_tidy else signature_file.update(target.store, target.name, current)
    return _removed(removed, max(len(before) - after, 0))


def _clear(target: _Target, arguments: argparse.Namespace) -> tuple[object, str]:
    return _removed(target.evict(0), target.on_file(signature_file.remove, "leaving") or 0)


# argparse names a converter in its error, as in "invalid size value".
def size(text: str) -> int:
    return location.parse_size(text)


def days(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "specjit", description="Run a JAX program, or inspect and tidy what specjit stores."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("run", help=run.SUMMARY)
    made = {}
    for name, action, summary in (
        ("list", _list, "one line for each executable and record"),
        ("show", _show, "all that is known about them"),
        ("prune", _prune, "remove damaged and least recently used executables, and old records"),
        ("clear", _clear, "remove all executables and records"),
    ):
        command = made[name] = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "path", nargs="?", help="a cache directory or a signature file, or its URL"
        )
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(action=action)
    made["show"].add_argument("name", nargs="?", help="a function's name, or the start of an id")
    made["prune"].add_argument("--max-size", type=size, help="such as 500MB")
    made["prune"].add_argument("--older-than", type=days, metavar="DAYS", help="unused this long")
    return parser


def _place(arguments: argparse.Namespace) -> PathOrUrl:
    if arguments.path:
        place = location.as_place(arguments.path)
        is_bare_name = (
            isinstance(place, Path) and not place.exists() and os.sep not in arguments.path
        )
        if not (arguments.action is _show and arguments.name is None and is_bare_name):
            return place
        arguments.name, arguments.path = arguments.path, None
    where = location.current()
    if where.url and arguments.action in (_list, _show):
        return where.url
    if where.url:
        print(f"specjit: only the local tier; name {where.url} to change that", file=sys.stderr)
    return location.as_place(where.directory)


def main(argv: Sequence[str]) -> int:
    arguments, prefix = _parser().parse_args(argv), "specjit"
    try:
        prefix += f": {(place := _place(arguments))}"
        if arguments.path and isinstance(place, Path) and not place.exists():
            raise CacheFileError("there is no such file or directory")
        data, text = arguments.action(_Target(place), arguments)
    except (OSError, SpecjitError) as error:
        cause = location.cause(error) if isinstance(error, OSError) else error
        print(f"{prefix}: {cause}", file=sys.stderr)
        return 1
    print(json.dumps(data, indent=2, ensure_ascii=False) if arguments.json else text)
    return 0
