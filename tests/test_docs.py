"""The manual's code runs, and prints what the pages show."""

import doctest
import re
import subprocess
import sys
import tempfile

import pytest
from support import ROOT, free_port

import specjit

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHOWN = "README.md", "tutorial.md"
CODE = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES
}


@pytest.mark.parametrize(
    "page", [n for n, blocks in CODE.items() if blocks and n not in (*SHOWN, "deploying.md")]
)
def test_a_pages_code_runs(project, page):
    source = "\n".join(CODE[page])
    project.write("test_page.py", source)
    process = project.start(*["-m", "pytest"] * ("def test_" in source), "test_page.py")
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors


@pytest.mark.parametrize("page", [p for p in PAGES if p.name in SHOWN], ids=SHOWN)
def test_two_runs_print_what_the_page_shows(project, page):
    def words(text):
        """Without times, the last digits of a loss, and places."""
        return " ".join(re.sub(r"\S*fit\.py:\d+|\d+\.\d+|\d+(?= steps)", "#", text).split())

    project.write("fit.py", "\n".join(CODE[page.name]))
    printed = words("".join(text for _ in "12" for text in project.start("fit.py").communicate()))
    for block in re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.splitlines():
            assert words(line) in printed


@pytest.mark.parametrize("name", ["specialize", "generated"])
def test_the_example_in_help_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(specjit, name), name, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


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


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text()):
        target = ROOT / (file or name)
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.M)
        assert not anchor or anchor in [
            heading.lower().replace(" ", "-").replace("'", "").replace("`", "")
            for heading in headings
        ]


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
        ROOT / "CONTRIBUTING.md",
        *ROOT.glob("tests/*/facts/*.py"),
    ]
    words = {word for path in files for word in re.findall(r"\w+", f"{path} {path.read_text()}")}
    page = (ROOT / "docs/architecture.md").read_text().partition("## JAX's private API")[0]
    named = {word for name in re.findall(r"`([\w./]+)`", page) for word in re.findall(r"\w+", name)}
    assert named - words == set()
