"""The disk cache keeps kernels and verdicts from one process to the next.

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
    """The folder that `HF_CB_CACHE_DIR` names, or else `hf_cb` in the user's cache."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or Path(home, "hf_cb")))


def load(key: str) -> bytes | None:
    """None if nothing is kept under this key, or if the file is damaged."""
    try:
        kept = _path(key).read_bytes()
    except OSError:
        return None
    return kept[_DIGEST:] if kept[:_DIGEST] == _digest(key, kept[_DIGEST:]) else None


def save(key: str, content: bytes) -> None:
    draft = folder() / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_digest(key, content) + content)
            draft.replace(_path(key))
        finally:
            draft.unlink(missing_ok=True)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _path(key: str) -> Path:
    return folder() / _digest(key, b"").hex()[:32]
