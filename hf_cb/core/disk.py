"""The cache folder, which keeps kernels and the probe's verdicts from one process to the next.

All of it can be made again, so nothing here fails.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

VARIABLE = "HF_CB_CACHE_DIR"
_DIGEST = 32  # bytes, before the content


def folder() -> Path:
    """Return the folder that `HF_CB_CACHE_DIR` names, or else `hf_cb` in the user's cache."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or Path(home, "hf_cb")))


def load(key: str) -> bytes | None:
    """Read what is kept under a key. Return None if there is nothing, or if the file is damaged."""
    try:
        kept = _path(key).read_bytes()
    except OSError:
        return None
    return kept[_DIGEST:] if kept[:_DIGEST] == _digest(key, kept[_DIGEST:]) else None


def save(key: str, content: bytes) -> None:
    """Keep content under a key, atomically. A folder that cannot be written is no error."""
    partial = folder() / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_digest(key, content) + content)
            partial.replace(_path(key))
        finally:
            partial.unlink(missing_ok=True)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _path(key: str) -> Path:
    return folder() / _digest(key, b"").hex()[:32]
