"""This module loads a job's model in stages, so that the weights load only after every check."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..core.chat import ChatOptions, Thought
from ..core.lazy import cached_property
from ..core.request import Completion
from .chats import CheckedChat, images_of, text_of
from .checkpoint import base_of, holder_of
from .context import context_length
from .images import load_image
from .json_text import JsonObject

if TYPE_CHECKING:
    import torch
    from transformers import (
        GenerationConfig,
        PreTrainedConfig,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

    from ..api.generator import ContinuousBatchGenerator
    from ..decoding.stop_strings import Spelling
    from ..decoding.text import Decoder
    from ..model import compat
    from .beams import StockBeamSearch

EncodedPrompt = list[int] | Mapping[str, Any]  # the second is a processor's output


class JobModel:
    """This class gives a job its model's config, tokenizer and weights, each loaded on first use.

    It also encodes prompts, and checks them against the model's limits.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        max_batch_size: int | None,
        trust_remote_code: bool | None,
        num_beams: int | None = None,
    ) -> None:
        """If `trust_remote_code` is None, transformers asks on the terminal."""
        self.name, self._dtype, self._max_batch_size = name, dtype, max_batch_size
        self._trust = {"trust_remote_code": trust_remote_code}
        self.num_beams = num_beams  # None leaves it to the generation config
        self.device: torch.device | None = None
        self.has_images = False  # whether the job has images
        self.is_sampled = False  # whether some request of the job is

    @cached_property
    def config(self) -> PreTrainedConfig:
        from transformers import AutoConfig

        with self._loading():
            try:
                return AutoConfig.from_pretrained(self.name, **self._trust)
            except (OSError, ValueError):
                if (base := base_of(self.name)) == self.name:
                    raise
            return AutoConfig.from_pretrained(base, **self._trust)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The generation config that the model will have, read without loading its weights."""
        from transformers import GenerationConfig

        from ..integrations.registry import register

        register()  # it may name our cache
        with self._loading():
            base = base_of(self.name)
            try:
                return GenerationConfig.from_pretrained(base)
            except OSError:  # older checkpoints keep these settings in the model's config
                return GenerationConfig.from_model_config(self.config.get_config_dict(base)[0])

    @property
    def beams(self) -> int:
        return self.num_beams or self.generation_config.num_beams or 1

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        with self._loading():
            name = holder_of(self.name, "tokenizer_config.json", "tokenizer.json")
            return AutoTokenizer.from_pretrained(name, **self._trust)

    @cached_property
    def processor(self) -> ProcessorMixin:
        from transformers import AutoProcessor

        with self._loading():
            name = holder_of(self.name, "processor_config.json", "preprocessor_config.json")
            return AutoProcessor.from_pretrained(name, **self._trust)

    @cached_property
    def reads_images(self) -> bool:
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        return type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    @cached_property
    def template(self) -> str | dict[str, str] | None:
        """The chat template for chats without images."""
        own = self.tokenizer.chat_template
        return own or (
            getattr(self.processor, "chat_template", None) if self.reads_images else None
        )

    @cached_property
    def positions(self) -> int | None:
        """The decoder's context length, if its config names one."""
        return context_length(self.config.get_text_config(decoder=True))

    def check_length(self, prompt: EncodedPrompt, spare: int) -> None:
        """Raise unless the prompt fits the context, with `spare` positions left for its answer."""
        limit, size = self.positions, len(ids_of(prompt))
        if self.config.is_encoder_decoder:
            limit, spare = self._source_positions, 0
        if limit and size + spare > limit:
            raise ValueError(f"the prompt has {size:,} tokens, and the model's context {limit:,}")

    def beam_budget(self, prompt: EncodedPrompt, budget: int) -> int:
        """Shorten a beam search's budget so that it ends with the model's table of positions.

        The generator ends its own rows there, but stock `generate` would fail.
        """
        config = self.config.get_text_config(decoder=True) if self.beams > 1 else None
        if not (config and self.positions) or getattr(config, "rope_parameters", None):
            return budget
        return min(budget, self.positions - self.width_of(prompt) + 1)

    def width_of(self, prompt: EncodedPrompt) -> int:
        """Return how many tokens the decoder has before its answer."""
        return 1 if self.config.is_encoder_decoder else len(ids_of(prompt))

    @cached_property
    def _source_positions(self) -> int | None:
        encoder = getattr(self.config, "encoder", None) or self.config
        return context_length(encoder.get_text_config(encoder=True))

    def weights(self) -> compat.Model:
        import transformers

        from ..integrations.registry import register

        register()  # a checkpoint's generation config may name our cache
        kind = transformers.AutoModelForCausalLM
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.reads_images and (self.has_images or not is_causal):
            kind = transformers.AutoModelForImageTextToText
        elif self.config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        with self._loading():
            loaded = kind.from_pretrained(self.name, dtype=self._dtype, **self._trust)
            return loaded.to(self.device)

    def generator(self) -> ContinuousBatchGenerator | StockBeamSearch:
        from ..api.generator import ContinuousBatchGenerator
        from .beams import StockBeamSearch, obstacle_to_beams

        model = self.weights()
        if self.beams > 1 and (obstacle := obstacle_to_beams(model, self.is_sampled)):
            notice = (
                f"{self.beams} beams: stock generate answers one prompt at a time, since {obstacle}"
            )
            print(f"{notice}; --num-beams 1 is faster", file=sys.stderr)
            return StockBeamSearch(model, self.tokenizer, self.beams)
        return ContinuousBatchGenerator(
            model,
            self.processor if self.has_images else self.tokenizer,
            max_batch_size=self._max_batch_size,
            num_beams=self.beams,
            num_return_sequences=1,
            **{"do_sample": False} if self.beams > 1 else {},
        )

    def thought(self, options: ChatOptions) -> Thought | None:
        """Find how the chat template marks a thought, under these options."""
        from ..inputs.templates import thought_of

        return thought_of(self._chat_encoder, options)

    def check_chat_options(self, options: ChatOptions) -> None:
        from ..inputs.templates import template_arguments

        template_arguments(self._chat_encoder, options)

    @property
    def _chat_encoder(self) -> Any:
        return (
            self.tokenizer if self.tokenizer.chat_template or not self.template else self.processor
        )

    def encode(
        self, chat: CheckedChat, as_chat: bool, options: ChatOptions | None = None
    ) -> EncodedPrompt:
        """Tokenize a chat: through the chat template if `as_chat`, and otherwise as plain text."""
        from ..inputs.chats import encode_chat
        from ..inputs.templates import NotInTemplate

        images = [load_image(source) for source in images_of(chat)]
        if images and not self.reads_images:
            raise ValueError(f"it has an image, and {self.name} reads only text")
        if as_chat and not self.template:
            raise ValueError(f"it is a chat, and {self.name} has no chat template")
        # These may have to load, which is not this row's fault.
        needs_processor = images or (as_chat and not self.tokenizer.chat_template)
        encoder, has_parts = (
            self.processor if needs_processor else self.tokenizer,
            self.reads_images,
        )
        try:
            if not as_chat:
                if images:
                    return dict(encoder(text=text_of(chat), images=images, return_tensors="pt"))
                return list(encoder.encode(text_of(chat)))
            left = iter(images)
            messages = [_with_images(one, left) if has_parts else _as_sent(one) for one in chat]
            inputs = encode_chat(messages, encoder, bool(images), options)
            return inputs if images else ids_of(inputs)
        except NotInTemplate:
            raise
        except Exception as error:  # a template may raise anything
            raise ValueError(f"it cannot be tokenised: {error}") from error

    def piece(self, token: int) -> bytes:
        """Return the bytes that spell the token, which may be part of a character."""
        return _as_bytes(self._spelling.texts.get(token, b""))

    def shown(self, token: int) -> bytes:
        """Return the bytes that the token adds to a text. A special token adds none."""
        return _as_bytes(self._spelling.shown(token))

    @cached_property
    def _spelling(self) -> Spelling:
        from ..decoding.stop_strings import spelling_of

        return spelling_of(self.tokenizer)

    @cached_property
    def decoder(self) -> Decoder:
        from ..decoding.text import Decoder

        return Decoder(self.tokenizer)

    def finish_reason(self, done: Completion, budget: int) -> str:
        """Return why the answer ended. An EOS that was forced at the budget counts as "length"."""
        is_forced = self.generation_config.forced_eos_token_id is not None
        if is_forced and done.finish_reason == "eos" and len(done.tokens) == budget:
            return "length"
        return done.finish_reason

    def check_answer_options(self, options: dict[str, Any]) -> None:
        """Raise if these options of a request, for its tools and constraints, are wrong or cannot be met."""
        from ..api.answers import AnswerOptions
        from ..decoding.schema import Schemas

        answer = AnswerOptions(options, {}, self.config.get_text_config(decoder=True).vocab_size)
        if constraint := answer.constraint:
            self.check_no_beams()
            constraint.guide(Schemas(self.tokenizer, frozenset(), constraint.option))
        answer.format_of([], (), self.tokenizer, None)

    def check_no_beams(self) -> None:
        """Raise if the job uses beams, which cannot follow a grammar."""
        if self.beams > 1:
            raise ValueError(
                f"{self.beams} beams cannot follow a JSON schema, choices or a regex; pass --num-beams 1"
            )

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Turn any error in loading into an `OSError`, and keep progress bars out of logs.

        A `ValueError` would be taken for the fault of one row, and the job would go on.
        """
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
    """Return the options that sample so, whatever the model's generation config says."""
    if not temperature:
        return {"do_sample": False, "temperature": 1.0}  # the log-probabilities are scaled by it
    return {"do_sample": True, "temperature": float(temperature), "top_p": float(top_p), "top_k": 0}


def ids_of(prompt: EncodedPrompt) -> list[int]:
    if not isinstance(prompt, Mapping):
        return prompt
    ids = prompt["input_ids"]  # a processor gives one row, and a tokenizer a flat list
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(ids[0] if ids and isinstance(ids[0], list) else ids)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _as_sent(message: JsonObject) -> JsonObject:
    """Return the message with a single text part as a string, which text models expect."""
    parts = message["content"]
    return message if len(parts) > 1 else message | {"content": text_of([message])}


def _with_images(message: JsonObject, images: Iterator[object]) -> JsonObject:
    parts = [
        {"type": "image", "image": next(images)} if part["type"] == "image" else part
        for part in message["content"]
    ]
    return message | {"content": parts}
