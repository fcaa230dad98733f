"""What a URL does without a server."""

import sys

import pytest

import specjit
from specjit import SpecjitError
from specjit._cache.store import object_store
from specjit._cache.store.byte_store import (
    DirectoryStore,
    read_segments,
    write_segment,
)


@pytest.mark.parametrize(
    ("url", "missing", "cure"),
    [
        ("s3://me:hunter2@bucket/x", "s3fs", r"specjit\[s3\]"),
        ("gs://bucket/x?token=hunter2", "gcsfs", r"specjit\[gcs\]"),
        ("s3://bucket/x", "fsspec", r"specjit\[s3\]"),
        ("s4://me:hunter2@bucket/x", "s4fs", "s4:// is unknown"),
        ("s3://me:hunter2@bucket/x", "nothing", r"no query, user or password|specjit\[s3\]"),
        ("s3:/bucket/x", "s3fs", "as a str"),
    ],
)
def test_a_url_that_cannot_work_is_an_error(monkeypatch, tmp_path, url, missing, cure):
    from fsspec.registry import _registry

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(_registry, "s3", raising=False)
    for use in specjit.set_cache_dir, specjit.save, specjit.warm_start:
        with pytest.raises(SpecjitError, match=cure) as caught:
            use(url)
        assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text", ["s3://me:a/b@c@bucket/x", "s3://bucket/x?sig=a/b", "s3://bucket/x?u=me@secret"]
)
def test_a_url_prints_without_credentials(text):
    assert "secret" not in f"{object_store.Url(text)}" and "a/b" not in f"{object_store.Url(text)}"


def test_a_file_url_is_a_local_directory(tmp_path):
    specjit.set_cache_dir(tmp_path.as_uri())
    specjit.specialize(lambda x: x + 1, persist=True)(1.0)
    assert len(list(tmp_path.glob("*.sjx"))) == 1


def test_a_reader_follows_a_segment_that_is_replaced_meanwhile(tmp_path):
    class Racing(DirectoryStore):
        def read(self, name, limit=-1):
            if name == first:
                write_segment(self, "folder", lambda _: b"both", [first])
            return super().read(name, limit)

    first = write_segment(store := Racing(tmp_path), "folder", lambda _: b"one")
    assert list(read_segments(store, "folder").values()) == [b"both"]
