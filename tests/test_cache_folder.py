"""Where kernels and verdicts are kept."""

import pytest

from hf_cb.core import disk


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HF_CB_CACHE_DIR": "{}/ours", "XDG_CACHE_HOME": "{}/xdg"}, "ours"),
        ({"HF_CB_CACHE_DIR": "~/ours"}, "ours"),
        ({"HF_CB_CACHE_DIR": "", "XDG_CACHE_HOME": "{}/xdg"}, "xdg/hf_cb"),
        ({"NUMBA_CACHE_DIR": "{}/numba"}, ".cache/hf_cb"),
    ],
)
def test_the_folder_follows_our_variable_and_not_numbas(variables, expected, tmp_path, monkeypatch):
    for name in ("HF_CB_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "{}", **variables}.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    disk.save("key", b"content")
    assert [path.parent for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / expected]
