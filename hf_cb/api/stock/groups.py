"""The cutting of a batch into the groups that stock runs. Mostly there is one: the batch as it came."""

from __future__ import annotations

import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import torch

from ...inputs.model_inputs import PROMPT_INPUTS, is_extra
from ...inputs.padding import read_mask
from ...model import compat
from ...model.hooks import find_hooks
from ...model.host import Host
from ...model.ranks import needs_sync
from ...model.rope import LengthDependentRope
from ...probe.choose import choose_runner
from ...runners.base import RunnerKind
from ..fallback import Attempt
from ..options import refusal
from ..reasons import peft_routing
from ..settings import Settings

_BY_TOKEN = {"inputs", *PROMPT_INPUTS, "token_type_ids", "mm_token_type_ids"}
_BY_ROW = {
    *_BY_TOKEN,
    "decoder_input_ids",
    "decoder_attention_mask",
    "input_features",
    "input_values",
}
# With these options for stock, rows still do not depend on each other, and their results can be joined.
_CAN_BE_CUT = {"num_beams", "cache_implementation", "cache_config", "compile_config"}
_BY_STEP = ("output_scores", "output_logits", "output_hidden_states")


@dataclass
class Group:
    """The rows that go into one call of stock."""

    rows: list[int]  # of the prompts
    columns: slice | None = None  # all that is left without their padding


class CallTensors:
    """The tensors of a call, and how they may be cut between rows."""

    def __init__(self, settings: Settings) -> None:
        self.settings, arguments = settings, settings.arguments
        self.tensors = {
            name: value
            for name, value in arguments.items()
            if torch.is_tensor(value) and value.ndim > 1
        }
        first = [self.tensors.get(name) for name in ("inputs", "input_ids", *self.tensors)]
        first += list((arguments.get("encoder_outputs") or ())[:1])
        self.count = next((len(tensor) for tensor in first if tensor is not None), 1)
        ids = self.tensors.get("inputs", self.tensors.get("input_ids"))
        self.ids = None if ids is None or ids.is_floating_point() else ids
        mask = self.tensors.get("attention_mask")
        is_padded = not (mask is None or settings.model.config.is_encoder_decoder or mask.all())
        self.mask = mask if is_padded else None  # of a decoder's prompts, if they have padding

    def of(self, group: Group) -> dict[str, torch.Tensor]:
        if len(group.rows) == self.count and group.columns is None:
            return {}
        return {
            name: value[group.rows][:, group.columns or slice(None)]
            for name, value in self.tensors.items()
        }

    def groups(self, budgets: list[int] | None, must_stay_whole: bool) -> list[Group]:
        """Cut the call into groups. Rows with different `budgets` cannot share one."""
        size = self.settings.max_batch_size or self.count
        whole = [Group(list(range(self.count)))]
        has_budgets = budgets is not None and len(set(budgets)) > 1
        spans = None if must_stay_whole else self._padded_spans()
        if size >= self.count and not has_budgets and not spans:
            return whole
        if must_stay_whole or self._is_seen_whole() or not self._has_rows():
            if has_budgets:
                raise refusal("max_new_tokens", "stock runs this batch whole, so pass one int")
            if size < self.count and self._has_media():
                why = "stock runs this call, and its inputs cannot be cut between rows"
                raise refusal("max_batch_size", why)
            return whole
        if spans and (runner := self._slow_runner()):
            size = runner.max_rows or size
        elif spans and self.tensors["attention_mask"][:, -1].all():
            spans = None  # padding on the left does no harm
        alike = defaultdict(list)
        for row in range(self.count):
            span = (spans[row].start, spans[row].stop) if spans else None
            alike[span, budgets[row] if budgets else None].append(row)
        return [
            Group(rows[first : first + size], slice(*span) if span else None)
            for (span, _), rows in alike.items()
            for first in range(0, len(rows), size)
        ]

    def manner(self, groups: list[Group]) -> str:
        """Say how stock runs these groups, for the warning."""
        if groups[0].columns:
            return "the prompts of each width together, as padding would change their answers"
        manner, rows = "it in smaller batches", len(groups[0].rows)
        if len(groups) == 1:
            is_larger = rows > (self.settings.max_batch_size or rows)
            manner = "the batch as it came" + ", whatever max_batch_size says" * is_larger
        if self.mask is not None:
            manner += "; its padding is kept, and counts wherever it does in a stock batch"
        return manner

    def prompt_width(self, sequences: torch.Tensor, group: Group) -> int:
        """Return how many columns of a group's result are its prompts."""
        if self.settings.model.config.is_encoder_decoder:
            if (start := self.tensors.get("decoder_input_ids")) is None:
                return 1
            has_added_start = start[group.rows[0], 0] != sequences[0, 0]
            return start.shape[1] + int(has_added_start)
        if self.ids is None:
            return int("inputs_embeds" not in self.tensors)
        return self.ids[:, group.columns or slice(None)].shape[1]

    def padded_prompts(self, of_a_group: torch.Tensor) -> torch.Tensor:
        """Return those of all rows as they came, also if they lost their padding or never started."""
        copies = self.settings.config.num_return_sequences
        if not self.settings.model.config.is_encoder_decoder and self.ids is not None:
            return self.ids.to(of_a_group).repeat_interleave(copies, dim=0)
        prompts = of_a_group[:1].repeat(self.count * copies, 1)
        if (start := self.tensors.get("decoder_input_ids")) is not None:
            prompts[:, -start.shape[1] :] = start.repeat_interleave(copies, dim=0)
        return prompts

    def _is_seen_whole(self) -> bool:
        """Return whether the user's code, the result or the model could tell a part from the batch."""
        settings, config, model = self.settings, self.settings.config, self.settings.model
        modules = list(model.modules())
        return bool(
            set(settings.for_stock) - _CAN_BE_CUT
            or config.cache_implementation == "paged"
            or settings.watchers
            or settings.stop_length
            or (config.return_dict_in_generate and any(getattr(config, n) for n in _BY_STEP))
            or (config.return_dict_in_generate and settings.has_own_generate)
            or compat.has_own_loop(model)
            or needs_sync(model, settings.synced_gpus)
            or find_hooks(modules)
            or peft_routing(model)
            or LengthDependentRope(model, modules)
        )

    def _has_rows(self) -> bool:
        settings = self.settings
        inputs = settings.model_inputs.items()
        names = {name for name, value in inputs if is_extra(name, value, settings.model)}
        return (
            {*names, *self.tensors} <= _BY_ROW | _encoders(settings.model)
            and all(len(tensor) == self.count for tensor in self.tensors.values())
            and self.tensors.get("position_ids", torch.empty(0)).ndim <= 2
            and isinstance(settings.config.decoder_start_token_id, int | None)
        )

    def _has_media(self) -> bool:
        return any(
            name in self.settings.model_inputs
            and name not in _BY_ROW
            and tensor.is_floating_point()
            for name, tensor in self.tensors.items()
        )

    def _padded_spans(self) -> list[slice] | None:
        """Return where the prompts lie, if they are text with padding that could be taken off."""
        if (mask := self.mask) is None:
            return None
        is_text = all(tensor.shape[:2] == mask.shape for tensor in self.tensors.values())
        if not is_text or not set(self.tensors) <= _BY_TOKEN - {"position_ids"}:
            return None
        with suppress(ValueError), Attempt():
            return read_mask("attention_mask", mask, mask.shape)
        return None

    def _slow_runner(self) -> RunnerKind | None:
        """Return the model's runner, if padding would change the answers of its rows."""
        model = self.settings.model
        # A model that is told its positions and has only plain attention is spared the probe.
        takes_positions = "position_ids" in inspect.signature(type(model).forward).parameters
        kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
        if takes_positions and set(kinds) <= {"full_attention", "sliding_attention"}:
            return None
        with Attempt():
            runner = choose_runner(Host(model)).kind
            return None if runner.refills else runner
        return None


def _encoders(model: compat.Model) -> set[str]:
    """Return the name of an encoder's input, which always has a row axis."""
    return {compat.encoder_input(model)} if model.config.is_encoder_decoder else set()
