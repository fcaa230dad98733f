"""Embeds a real text with `docs/examples/embed.py`, in a new process."""

import json
import pydoc_data.topics
import sys
import time
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "docs/examples"))
import embed

LINES = 1000


def real_text():
    """The start of the Python language reference, as it ships with Python."""
    lines = (line.strip() for line in "\n".join(pydoc_data.topics.topics.values()).splitlines())
    return [line for line in lines if any(map(str.isalpha, line))][:LINES]


def padded_by_hand(weights, tokens, jitted=jax.jit(embed.forward)):  # noqa: B008
    rows, columns = tokens.shape
    size = next(size for size in embed.TOKEN_SIZES if size >= columns)
    padding = (0, 0 if rows == 1 else embed.BATCH - rows), (0, size - columns)
    return np.asarray(jitted(weights, np.pad(tokens, padding)))[:rows]


if __name__ == "__main__":
    encode = {"jit": jax.jit(embed.forward), "by hand": padded_by_hand, "specjit": embed.encode}
    (tokenizer, weights), text = embed.load_model(), real_text()
    work = [*embed.batches(tokenizer, text), *embed.batches(tokenizer, ["how are errors caught?"])]
    jax.block_until_ready(weights)
    started, times = time.perf_counter(), []
    for _, tokens in work:
        np.asarray(encode[sys.argv[1]](weights, tokens))
        times.append(time.perf_counter() - started)
    print(json.dumps([times[0], times[-1]]))
