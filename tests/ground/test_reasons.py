"""The table of reasons is whole, in use, and what the manual shows."""

import re
import runpy

import jax.numpy as jnp
import pytest
from support import ROOT

import specjit
from specjit._ground.reasons import Reason


def test_the_manual_has_the_table_as_it_is():
    page = runpy.run_path(str(ROOT / "docs/make_reasons.py"))["page"]()
    assert (ROOT / "docs/reasons.md").read_text("utf-8") == page, "Run docs/make_reasons.py."
    assert re.findall(r"^\| `(\w+)`", page, re.MULTILINE) == [*Reason.__members__]


def test_each_reason_is_given_somewhere_and_has_a_cure():
    source = "".join(path.read_text() for path in (ROOT / "specjit").rglob("*.py"))
    assert set(re.findall(r"\bReason\.([A-Z_]+)", source)) == {each.name for each in Reason}
    assert [each for each in Reason if not re.fullmatch(r"[A-Z].+\.", each.cure)] == []


def test_a_warning_explain_and_an_event_give_the_same_reason():
    class Box:
        pass

    f, heard = specjit.specialize(lambda x: Box()), []
    specjit.add_listener(heard.append)
    try:
        with pytest.warns(specjit.FallbackWarning) as caught:
            f(jnp.ones(3))
    finally:
        specjit.remove_listener(heard.append)
    text = Reason.RETURNS_OBJECT(type="a Box").with_cure()
    assert text in str(caught[0].message) and text in specjit.explain(f)
    assert heard[-1].reason == Reason.RETURNS_OBJECT(type="a Box")
