"""The limits of the server, beyond those of any body in OpenAI's format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_core import from_json, to_json

from ..core.chat import JsonObject
from ..inputs.image_files import MAX_PIXELS, image_size
from ..openai.errors import RequestError

MAX_BODY = 32 << 20  # bytes
# A body's small values take far more time and memory than its bytes, all of it under Python's lock.
MAX_COMMAS, MAX_OPENINGS, MAX_OPTION_COMMAS = 4_000_000, 500_000, 50_000
_PROMPTS = ("prompt", "messages", "token_ids", "tokens")
MAX_IMAGES, MAX_ASPECT = 64, 200  # a processor may scale an image up until its short side fits
MAX_OPEN_CHOICES, MAX_OPEN_BYTES = 16_384, 4 << 30


class Load:
    """What the open requests hold. Only the event loop changes it."""

    def __init__(self) -> None:
        self.choices = self.bytes = 0

    @contextmanager
    def holding(self, choices: int = 0, bytes: int = 0) -> Iterator[None]:
        """Count these for the length of the block. Raises if there is no room for them."""
        limits = f"{MAX_OPEN_CHOICES:,} choices and {MAX_OPEN_BYTES >> 20:,} MiB"
        if 2 * bytes > MAX_OPEN_BYTES:
            message = (
                f"the prompts would take {bytes >> 20:,} MiB, over half of the queue; split them"
            )
            raise RequestError(message, code="request_too_large")
        if self.choices + choices > MAX_OPEN_CHOICES or self.bytes + bytes > MAX_OPEN_BYTES:
            raise RequestError(f"the queue is full, at {limits}; try again", code="queue_full")
        self.choices, self.bytes = self.choices + choices, self.bytes + bytes
        try:
            yield
        finally:
            self.choices, self.bytes = self.choices - choices, self.bytes - bytes


def check_body_size(size: int) -> None:
    if size > MAX_BODY:
        raise RequestError(f"a body may take {MAX_BODY >> 20} MiB", code="request_too_large")


def parsed(content: bytearray) -> JsonObject:
    """Parse a body, unless it has too many values. Their marks are counted, also within strings."""
    message = (
        f"a body may have {MAX_COMMAS:,} commas, {MAX_OPTION_COMMAS:,} of them outside its prompts, "
        f"and {MAX_OPENINGS:,} of `[`, `{{` and `:`"
    )
    if content.count(b",") > MAX_COMMAS or sum(map(content.count, b"[{:")) > MAX_OPENINGS:
        raise RequestError(message, code="request_too_large")
    try:
        given = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    if to_json(given | dict.fromkeys(_PROMPTS)).count(b",") > MAX_OPTION_COMMAS:
        raise RequestError(message, code="request_too_large")
    return given


def check_images(sources: list[str]) -> None:
    """Raise if a request's images would take too much memory. None is decoded for that."""
    sizes = [image_size(source) for source in sources[:MAX_IMAGES]]
    if (
        len(sources) > MAX_IMAGES
        or sum(width * height for width, height in sizes) > MAX_PIXELS
        or any(max(size) > MAX_ASPECT * min(size) for size in sizes)
    ):
        raise RequestError(
            f"a request may have {MAX_IMAGES} images, of {MAX_PIXELS:,} pixels in all, and none "
            f"over {MAX_ASPECT} times as long as it is wide",
            "messages",
        )
