"""Greedy decoding of distilbert/distilgpt2 with a KV cache, to the end of the sentence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from solvers import Program

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, PROMPT, NEW, FULL_STOP = 6, 12, 768, 16, 32, 13
PROMPTS = "The capital of France is", "When the rain stopped, we", "A compiler is a program that"


def _norm(weights, name, x):
    x = jax.nn.standardize(x, epsilon=1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def forward(weights, tokens, start, last, cache):
    """The logits after `tokens[last]`, where `tokens` begin at position `start`."""
    positions = start + jnp.arange(len(tokens))
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    is_visible, updated = jnp.arange(PROMPT + NEW) <= positions[:, None], []
    for layer, (keys, values) in enumerate(cache):
        mixed = _linear(weights, f"h.{layer}.attn.c_attn", _norm(weights, f"h.{layer}.ln_1", x))
        q, k, v = (part.reshape(len(tokens), HEADS, -1) for part in jnp.split(mixed, 3, -1))
        keys = lax.dynamic_update_slice_in_dim(keys, k, start, 0)
        values = lax.dynamic_update_slice_in_dim(values, v, start, 0)
        updated.append((keys, values))
        heard = jax.nn.dot_product_attention(q, keys, values, mask=is_visible)
        x += _linear(weights, f"h.{layer}.attn.c_proj", heard.reshape(len(tokens), WIDTH))
        hidden = _linear(weights, f"h.{layer}.mlp.c_fc", _norm(weights, f"h.{layer}.ln_2", x))
        x += _linear(weights, f"h.{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return weights["wte.weight"] @ _norm(weights, "ln_f", x[last]), updated


def _prefill(weights, prompt, length):
    empty = jnp.zeros((PROMPT + NEW, HEADS, WIDTH // HEADS))
    return forward(weights, prompt, 0, length - 1, [(empty, empty)] * LAYERS)


def generate(weights, prompt, length):
    logits, cache = _prefill(weights, prompt, length)
    tokens = []
    for step in range(NEW):
        token = jnp.argmax(logits)
        tokens.append(token)
        if token == FULL_STOP:
            break
        logits, cache = forward(weights, token[None], length + step, 0, cache)
    return tokens


def generate_by_hand(weights, prompt, length):
    """The tokens in a buffer, and their count."""

    def trip(state):
        tokens, count, cache = state
        logits, cache = forward(weights, tokens[count - 1][None], length + count - 1, 0, cache)
        return tokens.at[count].set(jnp.argmax(logits)), count + 1, cache

    logits, cache = _prefill(weights, prompt, length)
    start = jnp.zeros(NEW, jnp.int32).at[0].set(jnp.argmax(logits)), 1, cache
    return lax.while_loop(lambda s: (s[1] < NEW) & (s[0][s[1] - 1] != FULL_STOP), trip, start)[:2]


def inputs():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {
        name.removeprefix("transformer."): jnp.asarray(array)
        for name, array in stored.items()
        if not name.endswith(".attn.bias")
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompts = [encoding.ids for encoding in tokenizer.encode_batch(list(PROMPTS))]
    return [
        (weights, jnp.asarray(np.pad(ids, (0, PROMPT - len(ids)))), jnp.int32(len(ids)))
        for ids in prompts
    ]


DECODER = Program(generate, generate_by_hand, inputs)
