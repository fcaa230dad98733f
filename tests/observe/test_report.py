"""The report, and how statistics and explanations show in a notebook."""

import html
import os
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjit
from specjit._observe import costs, timeline

HOSTILE = "</script><img src=x onerror=alert(1)>$rows"


def work():
    @jax.jit
    def step(x):
        return x * 2

    def masked(x):
        return x[: (x > 0).sum()].sum()

    def named(x, tag):
        return x + 1

    named.__qualname__ = HOSTILE
    jax.clear_caches()
    specjit.enable()
    step(np.ones(3)), step(np.ones(4)), step(np.ones(4, int))
    for tag in "a", "<b>":
        specjit.specialize(named)(1.0, tag)
        jax.jit(named, static_argnums=1)(1.0, tag)
    for n in range(2):
        jax.jit(lambda x: x + n)(1.0)
    specjit.disable()
    with warnings.catch_warnings(action="ignore"):
        eager = specjit.specialize(masked)
        for n in range(5):
            eager(jnp.arange(5.0) - n)


def test_recompiles_have_a_cause_and_a_cure_and_eager_compiles_a_line(tmp_path, events):
    work()
    specjit.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (
        "<img" not in page
        and page.count("</script>") == 2
        and "http" not in page.replace("http-equiv", "")
    )
    for text in (
        "x: f32[3] -> f32[4]",
        "Pad x to a few sizes",
        "the same dtype",
        "tag: 'a' -> '<b>'",
        "a new function object",
        "def step(x):",
        "return x[: (x > 0).sum()].sum()",
        "in place of a boolean mask",
    ):
        assert text in html.unescape(page)
    from_jax = [span for span in timeline.spans if span.label and span.kind in ("compile", "load")]
    assert len(from_jax) == events.compiles()


def test_time_inside_another_span_counts_once():
    outer, inner = timeline.Function("outer", "", 0), timeline.Function("inner", "", 0)
    spans = [("trace", 0, 10, 1, outer), ("compile", 2, 5, 1, inner), ("compile", 3, 4, 2, inner)]
    rows, total = costs.by_function([timeline.Span(*span, "", None) for span in spans])
    assert ([row.total for row in rows], total.total) == ([7, 4], 11)


def test_an_empty_report_and_a_bad_path(tmp_path):
    specjit.report(tmp_path / "empty.html")
    assert "Nothing was traced" in (tmp_path / "empty.html").read_text()
    with pytest.raises(specjit.SpecjitError, match="Cannot write the report"):
        specjit.report(tmp_path)


@pytest.mark.libraries
def test_in_a_notebook():
    from IPython.core.formatters import DisplayFormatter

    (f := specjit.specialize(lambda x: x + 1))(1.0)
    shown = DisplayFormatter().format(specjit.stats())[0]
    assert (
        shown["text/plain"] == str(specjit.stats())
        and "<th>&lt;lambda&gt;<td>" in shown["text/html"]
    )
    for text in specjit.explain(f), specjit.explain():
        assert DisplayFormatter().format(text)[0] == {"text/plain": text} and "first call" in text


@pytest.mark.browser
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_in_a_browser_with_ten_thousand_events(tmp_path, scheme):
    from playwright.sync_api import sync_playwright

    work()
    last = timeline.spans[-1]
    for n in range(10_000):
        start, function = last.end + n * 1e-3, timeline.Function(f"f{n % 1500}\udc80", "", 0)
        timeline.spans.append(last._replace(start=start, end=start + 2e-4, function=function))
    specjit.report(tmp_path / "page.html")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[offline]
        )
        page, noticed = browser.new_page(color_scheme=scheme), []
        for event in "request", "pageerror", "dialog", "console":
            page.on(event, lambda item, event=event: noticed.append(event))
        page.goto((tmp_path / "page.html").as_uri())
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (scheme == "light")
        assert page.evaluate("spans.length") > 10_000 and page.locator("tbody tr").count() == 500
        box = page.locator("canvas").bounding_box()
        page.mouse.move(box["x"] + box["width"] - 100, lane := box["y"] + 80)
        assert page.inner_text("#pointed").startswith("compile")
        page.mouse.down(), page.mouse.move(box["x"] + box["width"] - 200, lane), page.mouse.up()
        assert page.evaluate("view[1] - view[0] < whole[1] / 5")
        page.fill("input", "onerror")
        assert HOSTILE in page.locator("tbody tr:visible").first.inner_text()
        assert noticed == ["request"] and os.path.getsize(tmp_path / "page.html") < 1 << 20
