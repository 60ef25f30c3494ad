"""The prompt of each row of a table, from a column or a template."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from string import Formatter
from typing import Any

from ..core.chat import JsonObject
from ..core.checks import utf8_size
from ..inputs.image_files import ImageFolder, image_source
from ..openai.messages import CheckedChat, read_chat
from .columns import as_text, cell, is_blank, key_of, plain_name
from .generate_job import FIELDS, PromptRow
from .json_text import TypedNumber, dumps, loads
from .tables import LocatedRow
from .text import located

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class PromptBuilder:
    """The maker of each row's prompt, from one `column` or else from a `template`."""

    def __init__(
        self,
        column: str | None,
        template: str | None,
        system: str | None,
        image_column: str | None,
        keep: list[str],
        folder: ImageFolder,
    ) -> None:
        self._column, self._image_column, self._folder = column, image_column, folder
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._pieces = [] if template is None else _pieces(template)
        self._named = [name for _, name in self._pieces if name] if column is None else [column]
        self.kept = _kept(keep)
        self._optional = [*self.kept.values(), *filter(None, [image_column])]
        self.columns = list(dict.fromkeys(self._named + self._optional))

    def of(self, rows: Iterable[LocatedRow], source: str) -> Iterator[PromptRow]:
        """Yield each row's prompt. A kept or image column may be absent from some rows, but not all."""
        unseen = self._optional
        for where, row in rows:
            with located(where):
                unseen = [column for column in unseen if key_of(row, column) is None]
                prompt = self._filled(row) if self._column is None else _prompt(row, self._column)
                prompt_row = PromptRow(where, prompt, self._chat(prompt, row), self._keep(row))
            yield prompt_row
        if unseen:
            with located(source):
                cell(row, unseen[0])

    def _filled(self, row: JsonObject) -> str:
        values = {name: cell(row, name, may_be_empty=True) for name in self._named}
        if all(map(is_blank, values.values())):
            raise ValueError("every column of the template is empty; fill one in or remove the row")
        texts = {
            name: value.text if isinstance(value, TypedNumber) else as_text(value, name)
            for name, value in values.items()
        }
        return "".join(text + (texts[name] if name else "") for text, name in self._pieces)

    def _chat(self, prompt: str | list[JsonObject], row: JsonObject) -> CheckedChat:
        key = self._image_column and key_of(row, self._image_column)
        given = row[key] if key else None
        images = [
            image_source(image, self._folder)
            for image in (given if isinstance(given, list) else [given])
            if not is_blank(image)
        ]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = read_chat([*map(_as_plain_json, messages)], self._folder, images)
        if self._system and chat[0]["role"] == "system":
            raise ValueError("the chat has a system message of its own; remove it, or --system")
        if not isinstance(prompt, str):
            _check_for_output(prompt, "the chat")
        return read_chat(self._system, self._folder) + chat if self._system else chat

    def _keep(self, row: JsonObject) -> JsonObject:
        keys = {name: key_of(row, column) for name, column in self.kept.items()}
        kept = {name: row[key] for name, key in keys.items() if key is not None}
        for name, value in kept.items():
            _check_for_output(value, repr(self.kept[name]))
        return kept


def _prompt(row: JsonObject, column: str) -> str | list[JsonObject]:
    value = cell(row, column)
    is_spelt_out = isinstance(value, str) and _LIST_OF_OBJECTS.match(value)
    if is_spelt_out and plain_name(column) == "messages":  # as a CSV file must
        with located(f"{column!r} looks like a chat"):
            value = loads(value)
    return value if isinstance(value, list) else as_text(value, column)


def _as_plain_json(message: Any) -> Any:
    """Convert the fields that a template may print, such as a call's arguments. Content may hold bytes."""
    if not isinstance(message, dict):
        return message
    return {n: v if n in ("role", "content") else json.loads(dumps(v)) for n, v in message.items()}


def _check_for_output(value: object, name: str) -> None:
    with located(name):
        text = dumps(value)
    utf8_size(text, name)


def _pieces(template: str) -> list[tuple[str, str | None]]:
    """Split a template into pairs of literal text and the column that follows it."""
    hint = "write {column} for a column, and {{ or }} for a brace"
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"--template cannot be read ({error}); {hint}") from None
    for _, name, spec, conversion in parsed:
        if name == "" or spec or conversion:
            raise ValueError(f"--template has braces around more or less than a name; {hint}")
    if not any(name for _, name, _, _ in parsed):
        raise ValueError(f"--template names no column; {hint}")
    return [(text, name) for text, name, _, _ in parsed]


def _kept(keep: list[str]) -> dict[str, str]:
    """Parse `--keep` into a map from each name in the output to its column."""
    kept: dict[str, str] = {}
    for given in keep:
        column, _, name = given.partition("=")
        name = name or column
        if name in FIELDS or kept.get(name, column) != column:
            raise ValueError(
                f"--keep {given}: the output has a {name!r} already; "
                f"give it another name, as in --keep {column}=my_{name}"
            )
        kept[name] = column
    return kept
