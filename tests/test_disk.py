"""What is kept between processes."""

import pytest

from hf_cb.core import disk


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CB_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("length", [0, 10, 33])
def test_a_file_that_is_cut_short_counts_as_missing(length):
    disk.save("key", b"content")
    assert disk.load("key") == b"content" and disk.load("other") is None
    (path,) = disk.folder().iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert disk.load("key") is None


def test_there_may_be_no_place_for_it(tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    disk.save("key", b"content")
    assert disk.load("key") is None
