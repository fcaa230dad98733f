"""`specjit list | show | prune | clear`. It reads headers and records, never an executable."""

import argparse
import dataclasses
import datetime
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjit._cache import entries, location, signature_file
from specjit._cache.byte_store import DirectoryStore, Listed
from specjit._cache.signature_file import Record, Records
from specjit._errors import CacheFileError, SpecjitError

Item = dict[str, Any]


class _Target:
    """A cache directory, or a signature file on its own."""

    def __init__(self, path: Path) -> None:
        self.is_directory = path.is_dir()
        self.file = path / signature_file.NAME if self.is_directory else path
        self.store = DirectoryStore(self.file.parent)

    def executables(self) -> list[Listed]:
        return entries.find(self.store) if self.is_directory else []

    def records(self) -> Records:
        try:
            return signature_file.read(self.store, self.file.name)
        except CacheFileError as error:
            if not self.is_directory:
                raise
            print(f"specjit: skipping {self.file}: {error}", file=sys.stderr)
            return {}

    def items(self, details: bool) -> list[Item]:
        executables = [_executable(self, listed, details) for listed in self.executables()]
        return executables + [_record(record) for record in self.records().values()]


def _executable(target: _Target, listed: Listed, details: bool) -> Item:
    path, size, used = target.file.with_name(listed.name), listed.size, listed.last_used
    when = datetime.datetime.fromtimestamp(used).astimezone().isoformat(timespec="seconds")
    _, key, variant = path.stem.split("-")
    item = {"kind": "executable", "id": key[:8] + variant[:4], "function": "?", "size": size}
    item |= {"last_used": when, "path": str(path)}
    try:
        header, _ = entries.decode(target.store.read(listed.name))
    except OSError as error:
        return item | {"problem": location.cause(error)}
    item |= {"function": header["function"], "jax": header["jax"]}
    if details:
        item |= {
            "depends_on": [*header["parts"], *header.get("reads", ())],
            "variables": list(header["variables"]),
        }
    return item


def _record(record: Record) -> Item:
    item = {"kind": "record", "id": record.code[:6] + record.signature[:6]}
    return item | dataclasses.asdict(record)


def _line(item: Item) -> str:
    if item["kind"] == "executable":
        detail = item.get("problem") or f"{item['size']:,} bytes, last used {item['last_used']}"
    else:
        ways = ["eager"] * item["eager"] + ["literals"] * bool(item["literals"])
        detail = ", ".join(filter(None, [*ways, "guards" * item["guarded"], item["reason"]]))
    return f"{item['id']}  {item['kind']:<10}  {item['function']}  {detail}"


def _block(item: Item) -> str:
    def text(value: Any) -> str:
        return "".join(f"\n  {x}" for x in value) if isinstance(value, list) else f" {value}"

    return "".join(f"{name}:{text(value)}\n" for name, value in item.items())


def _list(target: _Target, arguments: argparse.Namespace) -> tuple[Any, str]:
    items = target.items(details=False)
    return items, "\n".join(map(_line, items)) or "Nothing is stored."


def _show(target: _Target, arguments: argparse.Namespace) -> tuple[Any, str]:
    name, items = arguments.name, target.items(details=True)
    if name is not None:
        items = [item for item in items if name == item["function"] or item["id"].startswith(name)]
        if not items:
            raise SpecjitError(f"no function or id is {name!r}; `specjit list` has them")
    return items, "\n".join(map(_block, items)) or "Nothing is stored."


def _removed(executables: int, records: int) -> tuple[Any, str]:
    counts = {"removed_executables": executables, "removed_records": records}
    return counts, f"Removed {executables} executables and {records} records."


def _prune(target: _Target, arguments: argparse.Namespace) -> tuple[Any, str]:
    removed = 0
    if target.is_directory:
        for name, _, _ in target.executables():
            try:
                entries.decode(target.store.read(name))
            except entries.DamagedEntryError:
                target.store.delete(name)
                removed += 1
            except OSError:  # Another version's, or just removed.
                pass
        limit = location.max_size() if arguments.max_size is None else arguments.max_size
        since = 0 if arguments.older_than is None else time.time() - arguments.older_than * 86400
        removed += entries.prune(target.store, limit, since)

    def current(records: Records) -> Records:
        latest = {record.function: record.code for record in records.values()}
        return {key: r for key, r in records.items() if r.code == latest[r.function]}

    before = target.records()
    is_tidy = len(current(before)) == len(before)
    after = (
        len(before) if is_tidy else signature_file.update(target.store, target.file.name, current)
    )
    return _removed(removed, max(len(before) - after, 0))


def _clear(target: _Target, arguments: argparse.Namespace) -> tuple[Any, str]:
    executables = entries.prune(target.store, 0) if target.is_directory else 0
    try:
        records = (
            signature_file.remove(target.store, target.file.name) if target.file.exists() else 0
        )
    except CacheFileError as error:
        if not target.is_directory:
            raise
        print(f"specjit: leaving {target.file}: {error}", file=sys.stderr)
        records = 0
    return _removed(executables, records)


# argparse names a converter in its error, as in "invalid size value".
def size(text: str) -> int:
    return location.parse_size(text)


def days(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("specjit", description="Inspect and tidy what specjit stores.")
    commands = parser.add_subparsers(required=True, metavar="command")
    made = {}
    for name, action, summary in (
        ("list", _list, "one line for each executable and record"),
        ("show", _show, "all that is known about them"),
        ("prune", _prune, "remove damaged and least recently used executables, and old records"),
        ("clear", _clear, "remove all executables and records"),
    ):
        command = made[name] = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("path", nargs="?", help="a cache directory or a signature file")
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(action=action)
    made["show"].add_argument("name", nargs="?", help="a function's name, or the start of an id")
    made["prune"].add_argument("--max-size", type=size, help="such as 500MB")
    made["prune"].add_argument("--older-than", type=days, metavar="DAYS", help="unused this long")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    path = location.as_path(arguments.path) if arguments.path else location.directory()
    is_bare_name = arguments.path and not path.exists() and os.sep not in arguments.path
    if arguments.action is _show and arguments.name is None and is_bare_name:
        arguments.name, arguments.path, path = arguments.path, None, location.directory()
    try:
        if arguments.path and not path.exists():
            raise CacheFileError("there is no such file or directory")
        data, text = arguments.action(_Target(path), arguments)
    except (OSError, SpecjitError) as error:
        cause = location.cause(error) if isinstance(error, OSError) else error
        print(f"specjit: {path}: {cause}", file=sys.stderr)
        return 1
    print(json.dumps(data, indent=2, ensure_ascii=False) if arguments.json else text)
    return 0
