"""Where a trace went, so that an outer trace can learn what a nested hit would have read."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from specjit._ground.facts.sites import Chain, Site
from specjit._ground.facts.sources import Source


@dataclass
class Trail:
    """It holds none of the user's objects."""

    codes: list[tuple[CodeType, Any]] = field(default_factory=list)
    """The user's code that ran, with the name of its module."""
    sites: list[tuple[CodeType, Site]] = field(default_factory=list)
    attributes: dict[tuple[Source, str, Chain], None] = field(default_factory=dict)
    wholes: list[Source] = field(default_factory=list)
    process: dict[Source, str] = field(default_factory=dict)
    """The environment variables that it read and the modules that it sought, with their checks."""
    triggers: set[Hashable] = field(default_factory=set)
    library_code: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    library_sites: list[tuple[CodeType, Site]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    asks_identity: bool = False
    is_blind: bool = False
