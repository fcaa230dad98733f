"""The embedding example. It needs the `embed` and `reference` extras, and downloads the model."""

import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")
search = pytest.importorskip("programs.search")


def test_embeddings_match_the_onnx_export(report, monkeypatch, tmp_path):
    monkeypatch.setenv("SPECJIT_CACHE_DIR", str(tmp_path))
    embed, texts = search.embed, [*search.real_text()[::10], "naïve 東京", "word " * 400]
    tokenizer, weights = embed.load_model()
    reference = onnxruntime.InferenceSession(
        embed.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    errors = []
    for text, ours in zip(texts, embed.embed(tokenizer, weights, texts), strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = reference.run(None, inputs)[0][0].mean(axis=0)
        errors.append(np.abs(ours - mean / np.linalg.norm(mean)).max())
    report(f"largest difference {max(errors):.1e} over {len(texts)} lines")
    assert max(errors) < 1e-4


def test_search(in_new_process, report, tmp_path, pytestconfig):
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    modes = {"jit": {}, "by hand": jax_cache, "specjit": {}}
    rounds = [
        [in_new_process("search.py", mode, **variables) for mode, variables in modes.items()]
        for _ in range(1 + pytestconfig.getoption("process_rounds"))
    ]
    for mode, cold, warm in zip(modes, rounds[0], np.median(rounds[1:], axis=0), strict=True):
        text = "first answer {:.2f} s, last {:.1f} s"
        report(f"{mode}: first run: {text.format(*cold)}; second run: {text.format(*warm)}")
