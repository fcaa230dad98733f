"""The manual's code runs, and its table of patterns is true."""

import re
import runpy
import subprocess
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, check, free_port

import specjit

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}
PATTERNS = re.findall(
    r"^\| `(.+)` \| (compiled|converted|literal|guarded|eager) \|$",
    (ROOT / "docs/guide.md").read_text(),
    re.M,
)


@pytest.mark.parametrize(
    "page", [n for n, blocks in CODE.items() if blocks and n != "deploying.md"]
)
def test_a_pages_code_runs(project, page):
    source = "\n".join(CODE[page])
    project.write("test_page.py", source)
    process = project.start(*["-m", "pytest"] * ("def test_" in source), "test_page.py")
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors


@pytest.mark.cpu
@pytest.mark.parametrize("store", ["directory", pytest.param("url", marks=pytest.mark.servers)])
def test_from_a_laptop_to_a_cluster(project, request, store):
    def compiles(*commands):
        """Each runs on a new machine."""
        homes = (tempfile.mkdtemp(dir=project.directory) for _ in commands)
        started = [
            project.start(*command, XDG_CACHE_HOME=home, SPECJIT_CACHE_KEY="key", **variables)
            for command, home in zip(commands, homes, strict=True)
        ]
        outputs = [process.communicate() for process in started]
        assert not any("Warning" in errors or "Traceback" in errors for _, errors in outputs), (
            outputs
        )
        return [int(output.split()[-2]) for output, _ in outputs]

    def ranks():
        address = f"127.0.0.1:{free_port()}"
        return [["train.py", address, rank] for rank in (0, 1)]

    for block in CODE["deploying.md"]:
        project.write(re.match(r"# (\w+\.py)", block)[1], block)
    variables = (
        {"SPECJIT_CACHE_DIR": request.getfixturevalue("bucket").url} if store == "url" else {}
    )
    assert compiles(["build.py"])[0] > 0
    assert compiles(["build.py"], ["serve.py"]) == [0, 0]
    assert [compiles(*ranks()), compiles(*ranks())] == [[1, 1], [0, 0]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.M)
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").replace("'", "").replace("`", "")
            for heading in headings
        ]


@pytest.mark.parametrize(("pattern", "way"), PATTERNS)
@pytest.mark.falls_back
def test_how_each_pattern_runs(project, pattern, way):
    is_statement = pattern.startswith(("while ", "for ", "if ")) or "`<br>`" in pattern
    body = (
        "\n    ".join([*pattern.split("`<br>`"), "return x"])
        if is_statement
        else f"return {pattern}"
    )
    source = project.write("pattern.py", f"def f(x, i, n):\n    {body}\n")
    f = specjit.specialize(runpy.run_path(str(source), {"jax": jax, "jnp": jnp, "np": np})["f"])
    with warnings.catch_warnings(action="ignore"):
        check(f, jnp.array([1.0, 4.0, 2.0, 3.0]), jnp.array([2, 1, 2]), 2)
    words = {"compiled": "compiled$", "literal": "the literals n$", "guarded": "compiled behind"}
    report = specjit.explain(f).splitlines()
    assert re.search((words | {"converted": "compiled$"}).get(way, "eager: "), report[2])
    assert (way == "converted") == (report[2].endswith("compiled") and "(converted)" in report[3])


@pytest.mark.slow
def test_the_digits_example_starts_warm(tmp_path):
    def run():
        command = [sys.executable, ROOT / "docs/examples/digits.py"]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        header, *_, totals = (
            line.split() for line in output[output.index("function") :].splitlines()
        )
        assert float(re.search(r"Accuracy: (.*)%", output)[1]) > 95
        return dict(zip(header, totals, strict=True))

    assert [run()["failed_traces"] for _ in range(2)] == ["1", "0"]


def test_the_architecture_page_uses_real_names():
    files = [
        *(ROOT / "specjit").rglob("*.py"),
        *ROOT.glob("docs/*.py"),
        *ROOT.glob("tests/*/facts/*.py"),
    ]
    words = {word for path in files for word in re.findall(r"\w+", f"{path} {path.read_text()}")}
    page = (ROOT / "docs/architecture.md").read_text().partition("## JAX's private API")[0]
    named = {word for name in re.findall(r"`([\w./]+)`", page) for word in re.findall(r"\w+", name)}
    assert named - words == set()
