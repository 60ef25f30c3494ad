"""A job's model, loaded in stages: the weights come only when all else has been checked."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .chats import Chat, images_of, text_of
from .images import load_image
from .json_text import Row

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

    from ..api.generator import ContinuousBatchGenerator
    from ..model import compat

Prompt = list[int] | Mapping[str, Any]  # the second is a processor's output


class Model:
    def __init__(
        self, name: str, dtype: str, max_batch_size: int | None, trust_remote_code: bool | None
    ) -> None:
        """With None for the last, transformers asks on the terminal."""
        self.name, self._dtype, self._max_batch_size = name, dtype, max_batch_size
        self._trust = {"trust_remote_code": trust_remote_code}
        self.device: torch.device | None = None
        self.sees = False  # whether the job has images

    @cached_property
    def config(self) -> PreTrainedConfig:
        from transformers import AutoConfig
        from transformers.utils import find_adapter_config_file

        with self._loading():
            try:
                return AutoConfig.from_pretrained(self.name, **self._trust)
            except (OSError, ValueError):
                if not (adapter := find_adapter_config_file(self.name)):
                    raise
            base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
            return AutoConfig.from_pretrained(base, **self._trust)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        with self._loading():
            return AutoTokenizer.from_pretrained(self.name, **self._trust)

    @cached_property
    def processor(self) -> ProcessorMixin:
        from transformers import AutoProcessor

        with self._loading():
            return AutoProcessor.from_pretrained(self.name, **self._trust)

    @cached_property
    def can_see(self) -> bool:
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        return type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    @cached_property
    def template(self) -> str | dict[str, str] | None:
        """For chats of text alone."""
        own = self.tokenizer.chat_template
        return own or (getattr(self.processor, "chat_template", None) if self.can_see else None)

    @cached_property
    def positions(self) -> int | None:
        config = self.config.get_text_config(decoder=True)
        return getattr(config, "max_position_embeddings", None)

    def weights(self) -> compat.Model:
        import transformers

        from ..api.registry import register

        register()  # a checkpoint's generation config may name our cache
        kind = transformers.AutoModelForCausalLM
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.can_see and (self.sees or not is_causal):
            kind = transformers.AutoModelForImageTextToText
        elif self.config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        with self._loading():
            loaded = kind.from_pretrained(self.name, dtype=self._dtype, **self._trust)
            return loaded.to(self.device)

    def generator(self) -> ContinuousBatchGenerator:
        from ..api.generator import ContinuousBatchGenerator

        return ContinuousBatchGenerator(
            self.weights(),
            self.processor if self.sees else self.tokenizer,
            max_batch_size=self._max_batch_size,
            num_beams=1,  # translators and summarisers ask for beams in their configs
            num_return_sequences=1,
        )

    def encode(self, chat: Chat, as_chat: bool) -> Prompt:
        """Unless `as_chat`, its text and images go in as they are."""
        images = [load_image(source) for source in images_of(chat)]
        if images and not self.can_see:
            raise ValueError(f"it has an image, and {self.name} reads only text")
        if as_chat and not self.template:
            raise ValueError(f"it is a chat, and {self.name} has no chat template")
        # These may have to load, which is not this row's fault.
        encoder, has_parts = self.processor if images else self.tokenizer, self.can_see
        try:
            if not as_chat:
                if images:
                    return dict(encoder(text=text_of(chat), images=images, return_tensors="pt"))
                return list(encoder.encode(text_of(chat)))
            left = iter(images)
            messages = [_with_parts(one, left) if has_parts else _with_text(one) for one in chat]
            template = None if encoder.chat_template else self.template
            apply = partial(
                encoder.apply_chat_template, chat_template=template, add_generation_prompt=True
            )
            if images:
                return dict(apply(messages, tokenize=True, return_dict=True, return_tensors="pt"))
            return list(encoder.encode(apply(messages, tokenize=False), add_special_tokens=False))
        except Exception as error:  # a template may raise anything
            raise ValueError(f"it cannot be tokenised: {error}") from error

    def piece(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        text = self._pieces.get(token, b"")
        return text.encode() if isinstance(text, str) else text

    @cached_property
    def _pieces(self) -> dict[int, str | bytes]:
        from ..decoding.stop_strings import spelling_of

        return spelling_of(self.tokenizer).texts

    def check_schema(self, schema: object) -> None:
        from ..decoding.schema import Schemas, schema_text

        Schemas(self.tokenizer, frozenset()).guide(schema_text(schema))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """It raises no `ValueError`, which would be taken for the fault of one row."""
        from transformers.utils import logging

        hides_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
        if hides_bars:
            logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # each format of weights has errors of its own
            raise OSError(f"cannot load {self.name!r}: {first_line(error)}") from error
        finally:
            if hides_bars:
                logging.enable_progress_bar()


def sampling(temperature: float, top_p: float) -> dict[str, Any]:
    """A request's options, whatever the model's config says of these."""
    if not temperature:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": float(temperature), "top_p": float(top_p), "top_k": 0}


def ids_of(prompt: Prompt) -> list[int]:
    return prompt["input_ids"][0].tolist() if isinstance(prompt, Mapping) else prompt


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _with_text(message: Row) -> Row:
    """A text model's template would print a list of parts as Python does."""
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


def _with_parts(message: Row, images: Iterator[object]) -> Row:
    """A vision model's template would pass over a plain string."""
    parts = [
        {"type": "image", "image": next(images)} if part["type"] == "image" else part
        for part in message["content"]
    ]
    return message | {"content": parts}
