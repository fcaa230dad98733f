import json
import os
import pickle
import shutil

import jax.numpy as jnp
import pytest
from support import ROOT

import specjit
from specjit._cache.cli.main import main


def größe(x):
    return x * 2


@pytest.fixture
def directory(tmp_path, monkeypatch):
    specjit.set_cache_dir(tmp_path)
    f = specjit.specialize(größe, persist=True)
    f(jnp.ones(1)), f(jnp.ones(2))
    with pytest.warns(specjit.FallbackWarning):
        specjit.specialize(lambda x: x.tolist())(jnp.ones(1))
    (tmp_path / "notes.sjx").write_text("mine")
    monkeypatch.delattr(pickle, "Unpickler")
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_list_and_show(directory, run, capsys):
    items = run("list", directory)
    assert [item["kind"] for item in items] == ["executable", "executable", "record"]
    assert run("list") == items and run("list", directory / "signatures.msgpack") == items[2:]
    assert len(run("show", "größe")) == 2
    assert "the function" in run("show", directory, items[0]["id"])[0]["depends_on"]
    main(["list"]), main(["show"]), main(["list", "--json"])
    assert capsys.readouterr().out.count("größe") >= 6


def test_prune_and_clear_remove_only_what_is_ours(directory, run):
    newer, older = (item["path"] for item in run("list")[:2])
    assert run("prune")["removed_executables"] == 0
    os.utime(older, (0, 0))
    assert run("prune", "--older-than", 30)["removed_executables"] == 1
    os.truncate(newer, 100)
    assert run("list")[0]["problem"] == "it is damaged"
    assert run("prune", "--max-size", "1GB")["removed_executables"] == 1
    assert run("clear") == {"removed_executables": 0, "removed_records": 1}
    assert run("list") == [] and (directory / "notes.sjx").read_text() == "mine"


def test_bad_input(directory, capsys):
    for arguments, message in [
        (["clear", directory / "notes.sjx"], "not a specjit signature file"),
        (["list", directory / "missing"], "no such file"),
        (["show", directory, "nothing"], "no function or id is 'nothing'"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert message in capsys.readouterr().err
    assert (directory / "notes.sjx").exists()


def test_python_dash_m(directory, project):
    project.write("empty", "")
    output, _ = project.start("-m", "specjit", "clear", directory).communicate()
    assert output == "Removed 2 executables and 1 records.\n"


def test_the_sample_directory_of_version_2_opens_whole(tmp_path, run):
    directory = shutil.copytree(ROOT / "tests/samples/directory-v2", tmp_path / "sample")
    executable, *records = run("show", directory)
    assert executable["function"] == "double" and "the argument x" in executable["depends_on"]
    assert executable["size"] > os.path.getsize(executable["path"])
    assert len(records) == specjit.warm_start(directory / "signatures.msgpack") == 2
    assert run("clear", directory) == {"removed_executables": 1, "removed_records": 2}
    assert not [path for path in directory.rglob("*") if path.is_file()]
