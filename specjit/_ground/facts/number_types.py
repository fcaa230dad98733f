"""Facts for the types of the numbers in an argument's tree metadata. Other trees get none.

The signature has already compared their values. Every hit follows these paths, so they go straight
to the attributes of the classes that are known to keep their metadata there.
"""

import collections
from collections.abc import Iterator
from typing import Any

import jax

from specjit._ground.facts.ledger import Ledger
from specjit._ground.facts.sources import Source, is_plain_key
from specjit._ground.jax_api import trees
from specjit._ground.objects import kinds
from specjit._ground.signatures import metadata
from specjit._ground.signatures.lengths import TrueLengths
from specjit._ground.signatures.module_reader import attribute_name
from specjit._ground.signatures.signature import key_text

_Places = Iterator[tuple[Any, Source]]


def note_number_types(ledger: Ledger, tree: Any, source: Source) -> None:
    pending = collections.deque([(tree, source)])
    while pending:
        node, place = pending.popleft()
        if jax.tree_util.is_tree_node(type(node)) and type(node) is not TrueLengths:
            pending += _note_node(ledger, node, place)


def _note_node(ledger: Ledger, node: Any, source: Source) -> _Places:
    """Yields the children."""
    keyed, own = jax.tree_util.flatten_one_level_with_keys(node)
    keyed, fields = list(keyed), source.to("fields", "__dict__")
    if (statics := _static_attributes(node, [key for key, _ in keyed])) is not None:
        for name, value in statics.items():
            if metadata.has_numbers(value):
                ledger.note(fields.to("name", name), "number types", value)
        yield from ((child, fields.to("name", attribute_name(key))) for key, child in keyed)
        return
    ledger.pass_through(source, node)
    cls = type(node)
    is_state = (cls.__module__, cls.__name__) == ("flax.nnx.statelib", "State")
    if is_state and type(mapping := vars(node).get("_mapping")) is dict:
        yield mapping, fields.to("name", "_mapping")
        return
    if cls is dict:
        if metadata.has_numbers(own):
            ledger.note(source, "key types", node)
    elif metadata.needs_types(node, own):
        ledger.note(source if own is node else source.to("metadata"), "number types", own)
    is_sequence = cls in (list, tuple) or (issubclass(cls, tuple) and not trees.pytree_rules(cls))
    for index, (key, child) in enumerate(keyed):
        if is_sequence or (cls is dict and is_plain_key(key.key)):
            yield child, source.to("item", index if is_sequence else key.key)
        else:
            yield child, source.to("child", (index, key_text(key)))


def _static_attributes(node: Any, keys: list[Any]) -> dict[str, Any] | None:
    """None unless the node is known to flatten into its attributes, as they are."""
    attributes, rules = kinds.instance_dict(node), trees.pytree_rules(type(node))
    if not (attributes and rules):
        return None
    if type(rules[0]) is str:  # A registered dataclass has its fields in place of functions.
        names = set(rules[:-1])
    elif _is_module(type(node), rules[0]):
        names = attributes.keys() - {"_pytree__nodes"}
    else:
        return None
    children = set(map(attribute_name, keys))
    if not names | children <= attributes.keys():
        return None
    return {name: attributes[name] for name in sorted(names - children)}


def _is_module(cls: type, flatten: Any) -> bool:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    is_nnx = getattr(flatten, "__module__", None) == "flax.nnx.pytreelib"
    return ("equinox", "Module") in bases or (is_nnx and ("flax", "Pytree") in bases)
