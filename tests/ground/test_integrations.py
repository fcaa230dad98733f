"""Each library is known to one file, which does not import it."""

import ast
import re

import pytest
from support import ROOT

from specjit._ground.integrations import INTEGRATIONS

# JAX has modules of these two names as well.
LIBRARIES = INTEGRATIONS.keys() - {"tree", "scipy"} | {"nnx", "linen", "eqx"}


def words_of_code(path):
    nodes = [*ast.walk(ast.parse(path.read_text()))]
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        for _, value in () if id(node) in docstrings else ast.iter_fields(node):
            yield from re.findall(r"[^\W_]+", value) if isinstance(value, str) else ()


def test_general_code_names_no_library():
    paths = (p for p in (ROOT / "specjit").rglob("*.py") if p.parent.name != "integrations")
    named = LIBRARIES - {"tqdm"}  # specjit shows its own progress with that.
    assert not [(path.name, word) for path in paths for word in named & {*words_of_code(path)}]


@pytest.mark.cpu
def test_one_new_file_is_enough_and_no_library_is_imported(project):
    project.write(
        "extra/tiny.py",
        """
        from specjit._ground.integrations import Integration
        INTEGRATION = Integration(caches=["tiny.ids"])
        """,
    )
    project.write(
        "main.py",
        """
        import json, pkgutil, sys
        listed = pkgutil.iter_modules
        def with_extra(path):  # As if the file lay among the others.
            if "integrations" in path[0]:
                path.append("extra")
            return listed(path)
        pkgutil.iter_modules = with_extra
        import specjit
        specjit.specialize(lambda x: x * 2, persist=True)(1.0)
        from specjit._ground.facts.library_reads import CACHES
        from specjit._ground.integrations import INTEGRATIONS
        imported = INTEGRATIONS.keys() & sys.modules.keys() - {"scipy"}  # JAX may import that.
        print(json.dumps(["tiny.ids" in CACHES, [*imported]]))
        """,
    )
    assert project.run() == [True, []]
