"""A checkpoint's files, and digests by which a resumed job can tell if they have changed.

Only content counts, so a folder that was copied or touched has the same digests.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WEIGHTS = "weights"
_ADAPTER_CONFIG = "adapter_config.json"
_SETTINGS = f"""config.json generation_config.json {_ADAPTER_CONFIG} tokenizer.json
    tokenizer_config.json chat_template.jinja chat_template.json preprocessor_config.json
    processor_config.json""".split()
# Of each list, transformers loads the first that is there.
_OF_A_MODEL = """model.safetensors model.safetensors.index.json pytorch_model.bin
    pytorch_model.bin.index.json""".split()
_OF_AN_ADAPTER = ["adapter_model.safetensors", "adapter_model.bin"]
_BLOCK, _READ = 1 << 25, 1 << 20  # bytes for one thread, and for one read


def checkpoint_digests(
    name: str, may_download: bool, revision: str | None = None
) -> dict[str, str]:
    """Return one digest for all the weights, and one for each file of settings.

    `name` is a folder or a Hub id. The weights of an adapter include those of its base model. The
    result is empty if no weights are found.
    """
    try:
        folder = _Folder(name, may_download, revision)
        if not (weights := list(_weights_in(folder))):
            return {}
        base = _Folder(other, may_download) if (other := folder.base()) else folder
        paths = {file: folder.find(file) or base.find(file) for file in _SETTINGS}
        settings = {file: _digest([path]) for file, path in paths.items() if path}
        return {WEIGHTS: _digest(weights), **settings}
    except (OSError, ValueError, LookupError, TypeError):  # loading the model will name the cause
        return {}


def base_of(name: str, revision: str | None) -> str:
    """Return the name of an adapter's base model. Any other checkpoint is its own base."""
    return _Folder(name, True, revision).base() or name


def has_adapter(name: str, revision: str | None) -> bool:
    return _Folder(name, True, revision).find(_ADAPTER_CONFIG) is not None


def holder_of(name: str, revision: str | None, *files: str) -> str:
    """Return the name of an adapter's base model, unless the adapter has one of these files itself."""
    folder = _Folder(name, True, revision)
    return name if not (base := folder.base()) or any(map(folder.find, files)) else base


class _Folder:
    """A model's files, on this disk or on the Hub."""

    def __init__(self, name: str, may_download: bool, revision: str | None = None) -> None:
        self.name, self.may_download = name, may_download
        self._commit = revision  # once it is a hash, a cached file needs no request

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        from transformers.utils import cached_file

        try:
            found = cached_file(
                self.name, file, revision=self._commit, local_files_only=not self.may_download
            )
        except OSError:
            return None
        if found and "/" not in file:
            self._commit = Path(found).parent.name
        return Path(found) if found else None

    def base(self) -> str | None:
        """Return the name of the base model, if this is an adapter with no model of its own."""
        is_whole = self.find("config.json") and Path(self.name).is_dir()
        if is_whole or not (adapter := self.find(_ADAPTER_CONFIG)):
            return None
        return str(json.loads(adapter.read_bytes())["base_model_name_or_path"])


def _weights_in(folder: _Folder) -> Iterator[Path]:
    base = folder.base()
    model = _Folder(base, folder.may_download) if base else folder
    config = json.loads(_first(model, ["config.json"]).read_bytes())
    named = config.get("transformers_weights")
    path = _first(model, [named] if named else _OF_A_MODEL)
    if path.name.endswith(".index.json"):
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        yield from (_first(model, [shard]) for shard in sorted(shards))
    else:
        yield path
    if folder.find(_ADAPTER_CONFIG):
        yield _first(folder, _OF_AN_ADAPTER)


def _first(folder: _Folder, files: list[str]) -> Path:
    for file in files:
        if path := folder.find(file):
            return path
    raise FileNotFoundError(files[0])


def _digest(paths: list[Path]) -> str:
    """Return a digest of every byte of these files, since training may change a single row.

    It takes a CRC of each block on all cores, which keeps up with the disk, and the model then
    loads from the page cache. It guards against accidents, not against forgery.
    """
    blocks = [(path, start) for path in paths for start in range(0, path.stat().st_size, _BLOCK)]
    with ThreadPoolExecutor() as threads:
        checksums = list(threads.map(_checksum, blocks))
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]


def _checksum(block: tuple[Path, int]) -> int:
    path, start = block
    checksum = 0
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_BLOCK // _READ):
            checksum = zlib.crc32(file.read(_READ), checksum)
    return checksum
