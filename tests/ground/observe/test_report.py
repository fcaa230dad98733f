"""The report, and how statistics and explanations show in a notebook."""

import contextlib
import html
import os
import re
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjit
from specjit._ground.observe import costs

HOSTILE = "</script><img src=x onerror=alert(1)>$rows"


def work():
    @jax.jit
    def step(x):
        return x * 2

    def masked(x):
        return jnp.repeat(x, (x > 0) * 1).sum()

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


@pytest.mark.falls_back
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
        "return jnp.repeat(x, (x > 0) * 1).sum()",
        "in place of a boolean mask",
    ):
        assert text in html.unescape(page)
    from_jax = [span for span in costs.spans if span.label and span.kind in ("compile", "load")]
    assert len(from_jax) == events.compiles()


URL = ""


class Config:
    def __init__(self, url):
        self.url = url

    def __repr__(self):
        return self.url


@jax.tree_util.register_pytree_with_keys_class
class Named:
    def __init__(self, name, value):
        self.name, self.value = name, value

    def tree_flatten_with_keys(self):
        return [(self.name, self.value)], self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(name, *children)


def quoting(x, config):
    try:
        return x * float(x)
    except TypeError:
        raise ValueError(f"cannot reach {config.url}") from None


def every_value(x, config):
    return x * sum(len(str(value)) for value in config.url.values())


SECRETS = {
    "attribute": (lambda x, c: x * len(c.url), Config),
    "global": (lambda x, _: x * len(URL), lambda s: None),
    "variable": (lambda x, _: x * len(os.environ["URL"]), lambda s: None),
    "bytes": (lambda x, s: x, str.encode),
    "NumPy's string": (lambda x, s: x, np.str_),
    "item": (lambda x, d: x, lambda s: {"url": [s, f"it's {s}", f"\"{s}'"]}),
    "key": (lambda x, d: x, lambda s: {s: 1.0, f"]'{s}": 1.0}),
    "key of a shape": (lambda x, d: x, lambda s: {"hunter": np.ones(int(s[-1]))}),
    "key of another type": (lambda x, d: x, lambda s: {Config(s): 1.0}),
    "key of a node": (lambda x, d: x, lambda s: Named(s, 1.0)),
    "key of a fact": (every_value, lambda s: Config({"hunter": s})),
    "keys of a fact": (every_value, lambda s: Config({s: 1})),
    "key of a lifted array": (
        lambda x, c: x * sum(c.url.values()),
        lambda s: Config({"hunter": jnp.ones(())}),
    ),
    "key of a literal": (lambda x, d: jnp.ones(*d.values()), lambda s: {"hunter": int(s[-1])}),
    "key of an iterator": (
        lambda x, c: x * next(*c.url.values()),
        lambda s: Config({s * 50: iter([1])}),
    ),
    "error": (quoting, Config),
    "source": (lambda x, _: x * len(f"pg://{URL}:hunter"), lambda s: None),
}


@pytest.mark.filterwarnings("ignore::specjit.FallbackWarning", "ignore::specjit.CacheWarning")
@pytest.mark.parametrize("kind", SECRETS)
def test_no_string_is_shown_that_is_not_itself_an_argument(kind, tmp_path, monkeypatch):
    plain, make = SECRETS[kind]
    specjit.enable()
    functions = [specjit.specialize(plain, maxsize=1), specjit.specialize(plain, persist=True)]
    for secret in "hunter1", "hunter2", "hunter1":
        monkeypatch.setitem(globals(), "URL", secret), monkeypatch.setenv("URL", secret)
        for f in functions:
            f(1.0, make(secret))
        with contextlib.suppress(TypeError, ValueError):  # It takes fewer kinds of argument.
            jax.jit(plain)(1.0, make(secret))
    specjit.report(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text())
    assert "first call" in page and not re.findall(".{0,80}hunt.{0,20}", page)


def test_the_report_still_says_what_changed(tmp_path):
    f, config = specjit.specialize(lambda c, b: b["image"] * len(c.url) * c.rate), Config("a")
    for config.url, config.rate, size in ("a", 1, 2), ("bb", 1, 2), ("bb", 2, 2), ("bb", 2, 3):
        f(config, {"image": np.ones(size)})
    specjit.report(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text())
    for text in "c.url changed", "c.rate: 1 -> 2", "b['image']: f32[2] -> f32[3]":
        assert text in page
    assert "c.url: 'a' -> 'bb'" in specjit.explain(f)


def test_time_inside_another_span_counts_once():
    outer, inner = costs.Function("outer", "", 0), costs.Function("inner", "", 0)
    spans = [("trace", 0, 10, 1, outer), ("compile", 2, 5, 1, inner), ("compile", 3, 4, 2, inner)]
    rows, total = costs.by_function([costs.Span(*span, "", None) for span in spans])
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
@pytest.mark.falls_back
def test_in_a_browser_with_ten_thousand_events(tmp_path, scheme):
    from playwright.sync_api import sync_playwright

    work()
    last = costs.spans[-1]
    for n in range(10_000):
        start, function = last.end + n * 1e-3, costs.Function(f"f{n % 1500}\udc80", "", 0)
        costs.spans.append(last._replace(start=start, end=start + 2e-4, function=function))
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
