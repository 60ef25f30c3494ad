"""A job's model, loaded in stages, so that the weights load only after every check."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..core.lazy import cached_property
from .checkpoint import base_of, has_adapter, holder_of

if TYPE_CHECKING:
    import torch
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

    from ..api.frontend import Frontend
    from ..api.generator import ContinuousBatchGenerator
    from ..model.compat import Model


class JobModel:
    """A checkpoint's configs, front end and weights, each loaded on first use."""

    def __init__(
        self,
        name: str,
        dtype: str,
        max_batch_size: int | None,
        trust_remote_code: bool | None,
        num_beams: int | None = None,
        revision: str | None = None,
    ) -> None:
        """Load nothing yet. If `trust_remote_code` is None, transformers asks on the terminal."""
        self.name, self.dtype, self._max_batch_size = name, dtype, max_batch_size
        self._trust = {"trust_remote_code": trust_remote_code}
        self.num_beams = num_beams  # None leaves it to the generation config
        self.revision = revision
        self.templates: dict[str, Any] = {}  # a `chat_template` or a `response_template` to use
        self.device: torch.device | str | None = None
        self.has_images = False  # whether the job has images

    @property
    def settings(self) -> dict[str, Any]:
        """Those of its choices that decide the answers, and that a job does not store itself."""
        return self.templates | ({"revision": self.revision} if self.revision else {})

    @property
    def beams(self) -> int:
        return self.num_beams or self._generation_config.num_beams or 1

    @cached_property
    def frontend(self) -> Frontend:
        """One that needs no weights. Set `has_images` and `num_beams` first."""
        import torch

        from ..api.frontend import Frontend

        config = copy.deepcopy(self._config)
        if has_adapter(self.name, self.revision):  # it may have added tokens
            text = config.get_text_config(decoder=True)
            text.vocab_size = max(text.vocab_size, len(self._tokenizer))
        with self._loading(), torch.device("meta"):
            skeleton = self._auto_class(with_images=True).from_config(config, **self._trust)
        skeleton.generation_config = self._generation_config
        return Frontend(skeleton, self.processor, **self._defaults)

    def generator(self) -> ContinuousBatchGenerator:
        from ..api.stock.search import SearchingGenerator

        return SearchingGenerator(self.weights(), self.processor, **self._defaults)

    def weights(self) -> Model:
        """Load the model, and then its adapter as PEFT does. transformers would drop DoRA's norms."""
        from ..integrations.registry import register

        register()  # a checkpoint's generation config may name our cache
        kind = self._auto_class(self.has_images)
        with self._loading():
            if not has_adapter(self.name, self.revision):
                options = {"dtype": self.dtype, **self._options(self.name)}
                return kind.from_pretrained(self.name, **options).to(self.device)
            from peft import PeftConfig, PeftModel

            base = base_of(self.name, self.revision)
            config = PeftConfig.from_pretrained(self.name, revision=self.revision)
            options = {"dtype": self.dtype, "revision": config.revision, **self._trust}
            model = kind.from_pretrained(base, **options)
            if size := self._adapters_vocabulary(model):
                model.resize_token_embeddings(size)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                # In a folder that holds a whole model too, transformers has loaded a "default".
                model = PeftModel.from_pretrained(
                    model, self.name, "adapter", torch_device="cpu", revision=self.revision
                )
            return model.to(self.device)

    def _adapters_vocabulary(self, model: Model) -> int | None:
        """Return the rows of the embeddings that the adapter has saved, or of its larger tokenizer."""
        from peft import load_peft_weights

        words = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is words)
        for key, tensor in load_peft_weights(self.name, "cpu", revision=self.revision).items():
            if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
                return len(tensor) if len(tensor) != len(words.weight) else None
        has_own = holder_of(self.name, self.revision, "tokenizer_config.json") == self.name
        return (
            len(self._tokenizer) if has_own and len(self._tokenizer) > len(words.weight) else None
        )

    def _options(self, name: str) -> dict[str, Any]:
        """Return the keywords for loading from the checkpoint, or from an adapter's base model."""
        return self._trust | (
            {"revision": self.revision} if self.revision and name == self.name else {}
        )

    @property
    def _defaults(self) -> dict[str, Any]:
        options = {"num_beams": self.beams, "num_return_sequences": 1}
        options |= {"do_sample": False} if self.beams > 1 else {}  # each request says so itself
        return options | {"max_batch_size": self._max_batch_size}

    def _auto_class(self, with_images: bool) -> Any:
        import transformers

        from ..inputs.model_inputs import reads_images

        is_causal = type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if reads_images(self._config) and (with_images or not is_causal):
            return transformers.AutoModelForImageTextToText
        if self._config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM

    @cached_property
    def _config(self) -> PreTrainedConfig:
        from transformers import AutoConfig

        with self._loading():
            try:
                return AutoConfig.from_pretrained(self.name, **self._options(self.name))
            except (OSError, ValueError):
                if (base := base_of(self.name, self.revision)) == self.name:
                    raise
            return AutoConfig.from_pretrained(base, **self._options(base))

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        from transformers import GenerationConfig

        from ..integrations.registry import register

        register()  # it may name our cache
        with self._loading():
            base = base_of(self.name, self.revision)
            revision = self._options(base).get("revision")
            try:
                return GenerationConfig.from_pretrained(base, revision=revision)
            except OSError:  # older checkpoints keep these settings in the model's config
                config, _ = self._config.get_config_dict(base, revision=revision)
                return GenerationConfig.from_model_config(config)

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        with self._loading():
            name = holder_of(self.name, self.revision, "tokenizer_config.json", "tokenizer.json")
            return self._with_templates(AutoTokenizer.from_pretrained(name, **self._options(name)))

    @cached_property
    def processor(self) -> Any:
        """The processor if the job needs it, for images or for its template, and else the tokenizer."""
        from transformers import AutoProcessor

        from ..inputs.model_inputs import reads_images

        if not reads_images(self._config) or (
            self._tokenizer.chat_template and not self.has_images
        ):
            return self._tokenizer
        with self._loading():
            name = holder_of(
                self.name, self.revision, "processor_config.json", "preprocessor_config.json"
            )
            return self._with_templates(AutoProcessor.from_pretrained(name, **self._options(name)))

    def _with_templates(self, encoder: Any) -> Any:
        """Set the user's templates. Without a response template, TRL's serves if it knows the chat's."""
        from ..inputs.templates import add_known_response_template

        tokenizer = getattr(encoder, "tokenizer", encoder)
        for name, template in self.templates.items():
            setattr(encoder if name == "chat_template" else tokenizer, name, template)
        add_known_response_template(encoder)
        return encoder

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
            why = first_line(error).removeprefix(f"cannot load {self.name!r}: ")
            raise OSError(f"cannot load {self.name!r}: {why}") from error
        finally:
            if hides_bars:
                logging.enable_progress_bar()


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
