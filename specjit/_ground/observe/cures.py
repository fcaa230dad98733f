"""What would have avoided a recompile."""

from specjit._ground.observe.events import Miss

NEW_FUNCTION = (
    "JAX keeps programs with the function object. Define and jit the function once, outside the "
    "loop, and pass what changes as arguments."
)
NEW_OBJECT = (
    "Make that object once, or give its class __eq__ and __hash__, as a frozen dataclass has. "
    "A lambda or a partial that is made anew never equals the last one."
)
EVICTED = "Raise maxsize, or let changing lengths share programs with dynamic=True."
DYNAMIC = "With dynamic=True, its lengths share a few programs, and the function needs no change."
NEW_PATH = "If there are many, write the branch with jnp.where or jax.lax.cond."


def for_miss(miss: Miss) -> str:
    """Empty for a first call."""
    if miss.was_evicted:
        return EVICTED
    name = next((name for name in miss.changed if name in miss.description), None)
    if name is None:
        return "Keep the arguments' structure the same from call to call." * bool(miss.nearest)
    part, old = miss.description[name], miss.nearest.get(name)
    subject = part.argument or name
    if part.kind == "array" and old and old.shape != part.shape:
        return (
            f"Pad {subject} to a few sizes, as specialize(dynamic=True) does, or drop a short "
            "last batch."
        )
    if part.kind == "array" and old:
        return (
            f"Give {subject} the same dtype and placement from the first call on. A Python number "
            "has a weak type, which jnp.asarray(value, dtype) removes."
        )
    if part.kind in ("literal", "fact"):
        return f"Pass {subject} as an array rather than a static value, or keep it to a few values."
    if part.kind == "setting":
        return f"Keep {name} the same from call to call."
    return f"Keep the structure of {subject} the same: its keys, lengths, Nones and static fields."
