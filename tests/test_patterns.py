"""How each of some ordinary Python patterns runs."""

import re
import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import check

import specjit

PATTERNS = {
    "compiled": [
        "x * n",
        "x[jnp.argmax(x)]",
        "x[x > 1]",
        "x.at[x > 1].set(0)",
        "jnp.nonzero(i > 1)",
        "jnp.unique(i)",
        "x[: i[0]]",
    ],
    "converted": [
        "x if x.sum() > 0 else -x",
        "x.min() > 0 and not x.max() > 9",
        "max(x[0], x[1])",
        "if x[0] > 0: x = x * 2",
        "while x.sum() > 1: x = x / 2",
        "for k in range(i[0]): x = x + k",
        "for k in range(50):\n    if x.sum() < 1: break\n    x = x / (k + 2)",
        "while True:\n    x = x / 2\n    if x.max() < 1: return x",
        "sums = []\nwhile len(sums) < 9 and x[0] > 0.1:\n"
        "    x = x / 2\n    sums.append(x.sum())\nreturn sums",
    ],
    "literal": [
        "x[:n]",
        "jnp.zeros(n)",
        "x.reshape(n, -1)",
        "sum(x * k for k in range(n))",
        "jax.lax.top_k(x, n)[0]",
        "x * {2: 0.5, 3: 0.1}[n]",
        'x * len(f"{n:03d}")',
    ],
    "guarded": [
        "x if n % 100 == 0 else -x",
        "x * [1, 2, 4][n % 3]",
        "jnp.arange(int(n / 0.5))",
        "x if x.sum() > 0 else x[1:]",
        "x.min() > 0 and x.max()",
        "while x.sum() > 5: x = x[1:]",
        "while x.sum() > 1: x = x / np.random.default_rng(0).uniform(2, 3)",
        "if x.min() < 0: raise ValueError",
        "x[: int(jnp.argmax(x))]",
        "x[: i[0].item()]",
        "x[x > 1].max()",
    ],
    "fallback": [
        "x * float(x[0])",
        "jnp.fft.fft(x[x > 1]).real",
        "np.cumsum(np.asarray(x))",
        "x * len(x.tolist())",
    ],
}
WORDS = {
    "compiled": "compiled$",
    "converted": "compiled$",
    "literal": "the literals n$",
    "guarded": "compiled behind",
    "fallback": "(eager|in segments): ",
}


@pytest.mark.parametrize(("way", "pattern"), [(w, p) for w in PATTERNS for p in PATTERNS[w]])
@pytest.mark.falls_back
def test_how_each_pattern_runs(project, way, pattern):
    is_statement = pattern.startswith(("while ", "for ", "if ")) or "\n" in pattern
    lines = [*pattern.splitlines(), "return x"] if is_statement else [f"return {pattern}"]
    source = project.write("pattern.py", "\n    ".join(["def f(x, i, n):", *lines]))
    f = specjit.specialize(runpy.run_path(str(source), {"jax": jax, "jnp": jnp, "np": np})["f"])
    with warnings.catch_warnings(action="ignore"):
        check(f, jnp.array([1.0, 4.0, 2.0, 3.0]), jnp.array([2, 1, 2]), 2)
    report = specjit.explain(f).splitlines()
    assert re.search(WORDS[way], report[2])
    assert (way == "converted") == (report[2].endswith("compiled") and "(converted)" in report[3])
