"""The loading of the images that a row holds or names.

Rows may come from anyone, so it opens only files under one folder, and never an address.
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ..core.checks import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_BYTES = 100_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others would start a program
_INLINE = re.compile(r"data:[\w/.+-]*;base64,")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|[/\\]{2}", re.IGNORECASE)


class ImageFolder(NamedTuple):
    """Where a job's images are, and outside which folder none is read."""

    start: Path = Path()  # of relative paths: the input's folder
    root: Path | None = None  # no file outside it is read; by default it is `start`


def image_folder(start: Path, root: Path | None) -> ImageFolder:
    """Return the job's `ImageFolder`. Raises if `--image-root` is not a folder."""
    if root is not None and not root.is_dir():
        raise ValueError(f"--image-root must be a folder, and {root} is not")
    return ImageFolder(start, root)


def image_source(value: object, folder: ImageFolder | None) -> str:
    """Turn a path, a URL, bytes or a dataset's image into a data URL, or a path within the `folder`."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str):
        raise ValueError(f"an image must be a path or a data URL, not {value!r:.40}")
    if value.startswith("data:"):
        return value
    if folder is None:
        raise ValueError("an image must be a `data:` URL; no file or address is opened")
    if value.startswith(("file:///", "file://localhost/")):
        value = url2pathname(urlsplit(value).path)
    if _ADDRESS.match(value := value.strip()):
        raise ValueError(
            f"the image {value!r:.100} is an address, and none is opened; "
            "download it and give its path, or a data URL"
        )
    root = folder.root or folder.start
    path = os.path.realpath(os.path.abspath(folder.start / value))
    if not Path(path).is_relative_to(os.path.realpath(root)):  # whether or not there is such a file
        where = "--image-root" if folder.root else "the input's folder"
        raise ValueError(
            f"the image {value!r:.100} lies outside {where}; pass an --image-root that holds it"
        )
    return path


def image_digest(source: str) -> str:
    """Return a digest of the image's bytes. It checks the header, and skips the slow decoding."""
    with _opened(source) as (content, _):
        return hashlib.sha256(content).hexdigest()[:16]


def image_size(source: str) -> tuple[int, int]:
    """Return the width and the height, from the header alone."""
    with _opened(source) as (_, image):
        return image.size


def load_image(source: str) -> Image:
    """Return the image upright and in RGB, as transformers loads one."""
    with _opened(source) as (_, image):
        from PIL.ImageOps import exif_transpose

        return exif_transpose(image).convert("RGB")


@contextmanager
def _opened(source: str) -> Iterator[tuple[bytes, Image]]:
    require("PIL", "images", "an image")
    import PIL.Image

    name = "the inline image" if source.startswith("data:") else f"the image {source!r:.200}"
    try:
        content = _content(source)
        with PIL.Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            yield content, image
    except PIL.UnidentifiedImageError:
        raise ValueError(f"{name} is none of {', '.join(_FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise ValueError(f"{name} passes the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises each for a damaged file
        raise ValueError(f"{name} cannot be read: {error!s:.200}") from None


def _content(source: str) -> bytes:
    if source.startswith("data:"):
        if not (start := _INLINE.match(source)):
            raise ValueError("it must start like data:image/png;base64,")
        return base64.b64decode(source[start.end() :])
    if os.path.realpath(source) != source:
        raise ValueError("it has become a link since the job began")
    if not (path := Path(source)).is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it passes the limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()
