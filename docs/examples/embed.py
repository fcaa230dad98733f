"""Semantic search over the lines of a text file, with all-MiniLM-L6-v2 written in plain JAX.

    pip install ".[embed]"
    python docs/examples/embed.py notes.txt "how do I undo a commit?"

The first run downloads the model (90 MB) and compiles. Later runs load the executables.
"""

import argparse
import sys
from pathlib import Path

import charset_normalizer
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import specjit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, MAX_TOKENS = 6, 12, 256
BATCH = 32
TOKEN_SIZES = (8, 16, 24, 32, 64, 128, MAX_TOKENS)


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def layer_norm(weights, name, x):
    normal = jax.nn.standardize(x, epsilon=1e-12)
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def transformer_layer(weights, name, x, mask):
    def heads(part):
        return dense(weights, f"{name}.attention.self.{part}", x).reshape(*mask.shape, HEADS, -1)

    query, key, value = heads("query"), heads("key"), heads("value")
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    attention = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e9))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(x.shape)
    x += dense(weights, f"{name}.attention.output.dense", mixed)
    x = layer_norm(weights, f"{name}.attention.output.LayerNorm", x)
    wide = jax.nn.gelu(dense(weights, f"{name}.intermediate.dense", x), approximate=False)
    x += dense(weights, f"{name}.output.dense", wide)
    return layer_norm(weights, f"{name}.output.LayerNorm", x)


def forward(weights, tokens):
    """A unit vector for each row of `tokens`. Token 0 is padding."""
    mask = tokens != 0
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = layer_norm(weights, "embeddings.LayerNorm", x)
    for layer in range(LAYERS):
        x = transformer_layer(weights, f"encoder.layer.{layer}", x, mask)
    pooled = jnp.where(mask[..., None], x, 0).sum(axis=1)
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12)


encode = specjit.specialize(
    forward,
    persist=True,
    buckets=[
        specjit.Bucket({"tokens": 0}, sizes=(1, BATCH), out_axes=0),
        specjit.Bucket({"tokens": 1}, sizes=TOKEN_SIZES, out_axes=None),
    ],
)
# The same vectors, with no axes or sizes to choose.
encode_dynamic = specjit.specialize(forward, persist=True, dynamic=True)


def load_model():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(MAX_TOKENS), None
    return tokenizer.compile(), jax.device_put(
        load_file(hf_hub_download(MODEL, "model.safetensors"))
    )


def batches(tokenizer, texts):
    """The positions of texts of like length, and their tokens."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    order = sorted(range(len(rows)), key=lambda position: len(rows[position]))
    for start in range(0, len(order), BATCH):
        positions = order[start : start + BATCH]
        tokens = np.zeros((len(positions), len(rows[positions[-1]])), np.int32)
        for row, position in zip(tokens, positions, strict=True):
            row[: len(rows[position])] = rows[position]
        yield positions, tokens


def embed(tokenizer, weights, texts, encode=encode):
    vectors = np.empty((len(texts), 384), np.float32)
    for positions, tokens in batches(tokenizer, texts):
        vectors[positions] = encode(weights, tokens)
    return vectors


def read_lines(path):
    """The lines that are not blank, by their numbers."""
    text = charset_normalizer.from_path(path).best()
    if text is None:
        raise ValueError("it is not a text file")
    lines = (
        line.strip() for line in str(text).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    )
    return {number: line for number, line in enumerate(lines, 1) if line}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("queries", nargs="+", metavar="query")
    parser.add_argument("--top", type=int, default=5, help="how many lines to show for each query")
    parser.add_argument("--dynamic", action="store_true", help="use dynamic=True, not buckets")
    arguments = parser.parse_args()
    try:
        lines = read_lines(arguments.file)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {arguments.file}: {getattr(error, 'strerror', error)}.")
    if not lines:
        sys.exit(f"{arguments.file} has no text to search.")
    tokenizer, weights = load_model()
    encoder = encode_dynamic if arguments.dynamic else encode
    numbers, vectors = list(lines), embed(tokenizer, weights, list(lines.values()), encoder)
    for query in arguments.queries:
        scores = vectors @ embed(tokenizer, weights, [query], encoder)[0]
        print(query)
        for best in np.argsort(-scores, kind="stable")[: arguments.top]:
            print(f"  {scores[best]:.2f}  line {numbers[best]}: {lines[numbers[best]]}")
    print(specjit.stats(), file=sys.stderr)


if __name__ == "__main__":
    main()
