"""The URL of an object store. It may hold credentials, so it prints without them."""

import importlib.util
import re
from dataclasses import dataclass

from specjit._ground.errors import OptionError

_SCHEME = r"([A-Za-z][\w+.-]+)"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclass(frozen=True, repr=False)
class Url:
    text: str

    def __repr__(self) -> str:
        start, _, rest = self.text.partition("://")
        user, _, place = rest.rpartition("@")
        # A "?" before the "@" is in a password, or else the "@" is in a query: neither is safe.
        return f"{start}://{'...' if '?' in user else place.partition('?')[0]}"

    @property
    def bucket(self) -> str:
        return "/".join(repr(self).split("/")[:3])

    def split(self) -> tuple["Url", str]:
        """Its folder, and its last name."""
        folder, _, name = self.text.rpartition("/")
        if "://" not in folder or "@" in name or "?" in name:
            raise OptionError(f"{self} names no file. Add one, as in {self}/signatures.msgpack.")
        return Url(folder), name


def parse(text: str) -> Url | None:
    """None for a local path. Raises OptionError if nothing that is installed can open the URL."""
    if match := re.match(_SCHEME + ":/(?!/)", text):
        raise OptionError(
            f"A URL starts with {match[1]}://, and pathlib drops one of those slashes. "
            "Pass the URL as a str."
        )
    if not (match := re.match(rf"(?:{_SCHEME}::)*{_SCHEME}://(.*)", text, re.DOTALL)):
        return None
    scheme = match[2].lower()
    _require_package(scheme)
    if not match[3].strip("/"):
        raise OptionError(f"The URL {scheme}:// needs a place, as in {scheme}://bucket/prefix.")
    place = match[3].rstrip("/")
    if scheme in _EXTRAS:
        if "?" in place or "@" in place.partition("/")[0]:
            raise OptionError(
                f"A {scheme}:// URL takes no query, user or password. Give credentials as the "
                "provider's own tools take them, such as AWS_ACCESS_KEY_ID or AWS_PROFILE."
            )
        place = re.sub("//+", "/", place)
    return Url(f"{text[: match.start(2)]}{scheme}://{place}")


def _require_package(scheme: str) -> None:
    """Imports little, since a process that finds all in its local tier never needs the client."""
    cure = f'Run `pip install "specjit[{_EXTRAS[scheme]}]"`.' if scheme in _EXTRAS else ""
    if not importlib.util.find_spec("fsspec"):
        raise OptionError(f"{scheme}:// needs fsspec. {cure or 'Run `pip install fsspec`.'}")
    from fsspec.registry import known_implementations, registry

    if scheme in registry:
        return
    if (known := known_implementations.get(scheme)) is None:
        raise OptionError(
            f"The scheme {scheme}:// is unknown. Use s3://, gs://, another that "
            "fsspec.available_protocols() lists, or a local path."
        )
    if not importlib.util.find_spec(package := re.split("[.:]", known["class"])[0]):
        raise OptionError(f"{scheme}:// needs {package}. {cure or f'Run `pip install {package}`.'}")
