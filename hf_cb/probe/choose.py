"""The probe, which picks a runner by what the model does, not by its name.

Three short prompts go through stock's steps, each alone. Then each runner, fastest first, runs them together, with a
chunked prefill, a refill and a trim. The first that gives the same logits is the one.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import torch

from ..backends.switches import read_switches
from ..cache import Pools
from ..cache.memory import is_out_of_memory, return_freed_pages
from ..core.fallback import Fallback
from ..core.job import Job
from ..core.media import Picture
from ..core.options import JobOptions
from ..core.prompt import Prompt
from ..core.stats import Stats
from ..core.window import FULL
from ..model import compat
from ..model.host import ChangedByTrial, Host
from ..model.patches import Patch, with_patches
from ..model.pictures import PIXELS, inputs_for_stock
from ..ops import quantised
from ..ops.base import Op, Unsupported, WindowOnlyInCache
from ..runners import kinds
from ..runners.accelerators import target_for
from ..runners.base import Runner, RunnerKind, hand_out
from ..runners.cohorts import Cohort
from ..runners.packed import PackedRunner
from ..runners.padded import PaddedRunner
from ..runners.padded_cache import INDEXED, TENSORS
from ..scheduling.plan import StepBudget, Traits
from ..scheduling.scheduler import Scheduler
from ..scheduling.tree import Sharing
from .dummy import BatchTrace, dummy_ids, dummy_source, stock_inputs
from .proof import Fault, fault_in_packing
from .users_code import examine
from .verdicts import Choice, kept_or_made

SHAPES = ((5, 3), (2, 4), (2, 2))  # width and steps of each prompt
CHUNK = 3
FAR = 100_003  # a false cache length, beyond any threshold at which a model changes its ways
# The error allowed in the logits, relative to their spread, by the narrowest numbers in a pass.
# Rounding stays several times below, and a wrong mask is far above.
TOLERANCE = {"full": 5e-4, "reduced": 0.12, "8 bits": 0.3}

T = TypeVar("T")


def choose_runner(host: Host) -> Choice:
    """Pick the fastest runner that gives stock's answers for the model as it is now."""

    def choose() -> Choice:
        fallback = examine(host)
        try:
            if not fallback:
                prove = partial(host.trial, partial(_proves_again, host))
                return kept_or_made(host, partial(_probe, host), prove=prove)
        except ChangedByTrial as change:
            fallback = Fallback(str(change), needs_batch=True)
        return replace(stock_steps(host, fallback.reason), fallback=fallback)

    return host.borrow(choose)


def stock_steps(host: Host, reason: str | None) -> Choice:
    """Return the choice that is right for any model, and needs no probe."""
    has_state = compat.keeps_state_on_layers(host.model)
    return Choice(kinds.STATEFUL if has_state else kinds.STOCK_STEPS, reason)


def why_no_images(
    host: Host, kind: RunnerKind, topic: str, sample: Callable[[], Job]
) -> str | None:
    """Say why a runner cannot take images. We cannot make them up, so this probes a `sample` of the caller's."""

    def probe() -> Choice:
        return Choice(kind, host.trial(partial(_try_pictures, kind, host, sample())))

    if host.has_unchecked_code:
        return probe().why_not_faster
    return kept_or_made(host, probe, topic).why_not_faster


def _try_pictures(kind: RunnerKind, host: Host, job: Job) -> str | None:
    """Run the prompt twice: once whole, and once in two pieces, the first of them in its pass."""
    assert job.prompt.media
    texts = _texts(host)
    steps, answer = SHAPES[0][1], texts[0][SHAPES[0][0] :]
    inputs = {"input_ids": host.tensor([list(job.prompt.ids)])}
    inputs |= inputs_for_stock(job.prompt.media, host.device)
    expected, cache = _stock_steps(host, inputs, answer)
    jobs = [Job(i, job.prompt, JobOptions(steps)) for i in range(2)]
    try:
        runner = kind.start(host, Stats())
        if _tower_mixes(runner, job.prompt.media.pictures[0]):
            return "the features of an image depend on the other images in its batch"
        runner.image_cache.max_pictures = 1  # stock had them together
        logits = drive(runner, dict.fromkeys(jobs, answer), tokens=job.prompt.width * 3 // 2)
    except Fallback:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it fails on images in pieces ({type(error).__name__}: {str(error)[:80]})"
    if _distance(logits, expected.repeat(2, 1)) > _tolerance(host, expected, cache):
        return "its logits change when rows with images share a batch"
    return None


def _tower_mixes(runner: Runner, picture: Picture) -> bool:
    """Tell whether a picture's features change when another one, made from it, shares its batch."""
    other = copy.copy(picture)
    other.inputs = picture.inputs | {PIXELS: 1 - picture.inputs[PIXELS].flip(-1)}
    alone = runner.image_cache.features([picture])[0]
    together = runner.image_cache.features([other, picture])[1]
    tolerance = _tolerance(runner.host, alone[0], None)
    return any(_distance(*pair) > tolerance for pair in zip(together, alone, strict=True))


def _probe(host: Host) -> Choice:
    choice = host.trial(partial(with_patches, _fast_products(host), partial(_try_runners, host)))
    recording = host.identity.key.recording
    host.refreshed_identity().note_recording(recording)  # a first pass may set some attributes
    if choice.kind is not kinds.PACKED:
        return choice
    fault = host.trial(partial(_fault_in_packing, host))
    return_freed_pages()  # a quantised model's own code expands every weight in each pass
    if fault is Fault.MIXES:
        return stock_steps(host, "one of its layers sums up numbers of all tokens in a pass")
    return replace(choice, is_proven=not fault)


def _fast_products(host: Host) -> list[Patch]:
    """Give our product to weight-only quantised layers, whose own code expands each weight in each pass."""
    switches = read_switches()
    if not (kind := target_for(host.device, switches)) or host.ranks:
        return []
    target = kind(host.device)

    def apply(op: Op, *arguments: Any) -> torch.Tensor:
        return op.run(*arguments) if compat.has_modes() else target.apply(op, *arguments)

    if patches := quantised.live_patches(host.modules, apply):
        target.start(switches.on)
    return patches if target.serves(quantised.QuantisedLinear) else []


def _proves_again(host: Host) -> bool:
    return not _fault_in_packing(host)


def _fault_in_packing(host: Host) -> Fault:
    fault = fault_in_packing(cast(PackedRunner, kinds.PACKED.start(host, Stats())))
    return max(fault, Fault.DOUBT) if host.identity.attributes_have_changed() else fault


def _try_runners(host: Host) -> Choice:
    texts = _texts(host)
    has_encoder = host.model.config.is_encoder_decoder
    trace = lru_cache(lambda: BatchTrace(host).take())
    try:
        expected, cache = _despite_one_shortage(partial(_reference, host, texts))
    except Exception as error:
        if not has_encoder or is_out_of_memory(error):
            raise
        why = f"it needs more than the probe can make up ({error!r:.80})"
        return Choice(kinds.STOCK_STEPS, why)
    if has_encoder and trace().counts_tokens:  # the probe has too few to fill an expert
        why = "it counts the tokens of a pass, as experts of limited capacity do"
        return Choice(kinds.APART, why)
    cache = getattr(cache, "self_attention_cache", cache)
    tolerance = _tolerance(host, expected, cache)

    def agrees(logits: torch.Tensor) -> bool:
        """Allow for layers that round more coarsely than the logits show, as quantised ones do."""
        distance = _distance(logits, expected)
        if not tolerance < distance <= TOLERANCE["8 bits"]:
            return distance <= tolerance
        return distance <= TOLERANCE[trace().precision] and not trace().mixes_rows

    problem: Unsupported | None = None
    reason = None
    for kind in kinds.FOR_ENCODER_DECODERS if has_encoder else kinds.FOR_DECODERS:
        if isinstance(problem, WindowOnlyInCache) and kind in (kinds.COUNTING, kinds.PADDED):
            continue
        outcome = _try(kind, host, texts, agrees)
        if isinstance(outcome, Runner):
            return Choice(kind, reason, *_costs(kind, outcome.pools, cache, expected.shape[1]))
        problem = outcome
        if kind.refills:
            reason = str(problem)
    kind = kinds.STOCK_STEPS if has_encoder else kinds.STATEFUL
    return Choice(kind, reason, *_costs(kind, Pools(), cache, expected.shape[1]))


def _costs(
    kind: RunnerKind, pools: Pools, cache: object, vocabulary: int
) -> tuple[Traits, dict[str, float]]:
    """Measure a runner's memory, from its `pools` and stock's `cache`, with each device's share of it."""
    layers, states, token_bytes = getattr(cache, "layers", ()), _states(cache), pools.token_bytes()
    length = sum(SHAPES[-1]) - 1
    sizes = [state.nbytes for state in states if state.ndim == 4 and state.shape[2] == length]
    keys = sum(sizes)
    recurrent = sum(state.nbytes for state in states) - keys
    if not kind.refills and keys:
        token_bytes = {FULL: keys // length}
    sampling = 6 * 4 * vocabulary  # a few float32 copies of the logits
    costs = Traits(token_bytes, row_bytes=2 * recurrent + sampling, state_bytes=recurrent)
    if kind.runner is PaddedRunner:  # one layer's keys and values, and the model's copy of them
        indexed = compat.tensors_in([vars(layer).get(INDEXED[0]) for layer in layers])
        copied = 4 * max(sizes, default=0) + 2 * sum(tensor.nbytes for tensor in indexed)
        costs = replace(costs, padding_bytes=copied // length)
    scanned = compat.tensors_in([vars(layer).get(TENSORS[1]) for layer in layers])
    if kind.runner is PackedRunner:  # our ops have one formula for prompts and for decoding
        own = pools.states.slot_bytes
        costs = replace(costs, row_bytes=2 * own + sampling, state_bytes=own)
    elif any(tensor.numel() for tensor in scanned):
        costs = replace(costs, steps_differ=True)
    held: Counter[str] = Counter()
    for state in states:
        held[str(state.device)] += state.nbytes
    return costs, {device: size / held.total() for device, size in held.items() if size}


def _try(
    kind: RunnerKind, host: Host, texts: list[list[int]], agrees: Callable[[torch.Tensor], bool]
) -> Runner | Unsupported:
    """Return the runner as its trial left it, or what is wrong with it."""

    def attempt(lie: int = 0) -> tuple[torch.Tensor, Runner]:
        _despite_one_shortage(lambda: kind.start(host, Stats()).check_assumptions(texts[0]))
        return _despite_one_shortage(lambda: _run(kind.start(host, Stats()), texts, lie))

    try:
        logits, runner = attempt()
    except Unsupported as error:
        return error
    except Fallback:
        raise
    except Exception as error:
        # The caller must hear of what is not the runner's fault.
        if is_out_of_memory(error) or not _fails(attempt):
            raise
        return Unsupported(
            f"it fails on rows of different lengths ({type(error).__name__}: {str(error)[:80]})"
        )
    if not agrees(logits):
        return Unsupported("its logits change when rows of different lengths share a batch")
    if runner.length_watch.asked and _fails(
        lambda: torch.testing.assert_close(attempt(FAR)[0], logits, equal_nan=True)
    ):
        return Unsupported("it takes positions from the length of the cache, which rows share")
    return runner


def _texts(host: Host) -> list[list[int]]:
    tokens = iter(dummy_ids(host, sum(map(sum, SHAPES))))
    return [[next(tokens) for _ in range(width + steps)] for width, steps in SHAPES]


def _reference(host: Host, texts: list[list[int]]) -> tuple[torch.Tensor, object]:
    runs = [
        _stock_steps(host, stock_inputs(host, number, text[:width]), text[width:])
        for number, (text, (width, _)) in enumerate(zip(texts, SHAPES, strict=True))
    ]
    return torch.cat([logits for logits, _ in runs]), runs[-1][1]


def _stock_steps(
    host: Host, inputs: dict[str, torch.Tensor], answer: list[int]
) -> tuple[torch.Tensor, object]:
    """Return the logits before each token of the answer, and the cache."""
    cohort = Cohort(host, inputs, len(answer), [])
    logits = [cohort.logits]
    for token in answer[:-1]:
        cohort.feed([token])
        logits.append(cohort.logits)
    return torch.cat(logits), cohort.kwargs.get(host.cache_argument)


def _states(cache: object) -> list[torch.Tensor]:
    layers = [vars(layer) for layer in getattr(cache, "layers", ())]
    return [state for state in compat.tensors_in(layers) if state.ndim]


def _tolerance(host: Host, logits: torch.Tensor, cache: object) -> float:
    return TOLERANCE["reduced" if is_reduced_precision(host, [logits, *_states(cache)]) else "full"]


def _run(runner: Runner, texts: list[list[int]], lie: int) -> tuple[torch.Tensor, Runner]:
    runner.length_watch.lie = lie
    answers = {}
    for i, (width, steps) in enumerate(SHAPES):
        prompt = Prompt("", tuple(texts[i][:width]), source=dummy_source(runner.host, i))
        answers[Job(i, prompt, JobOptions(steps))] = texts[i][width:]
    # Sources are never cut, and two must meet in one pass.
    tokens = max(job.prompt.width + 1 if job.prompt.source else CHUNK for job in answers)
    return drive(runner, answers, tokens), runner


def drive(runner: Runner, answers: dict[Job, list[int]], tokens: int) -> torch.Tensor:
    """Return the logits before each token of these answers, with so many prompt `tokens` in a step."""
    jobs = list(answers)
    scheduler = Scheduler(replace(runner.traits(Traits({FULL: 1})), sharing=Sharing.NOTHING))
    scheduler.add(jobs)
    budget = StepBudget(rows=2, tokens=tokens) if runner.kind.refills else StepBudget(rows=3)
    logits: dict[Job, list[torch.Tensor]] = {job: [] for job in jobs}
    while scheduler:
        plan = scheduler.plan(budget)
        runner.follow(plan)
        rows = hand_out(plan, runner.run(plan))
        scheduler.advance(plan)
        for job, row in zip(plan.jobs, () if rows is None else rows, strict=True):
            logits[job].append(row)
            job.tokens.append(answers[job][len(job.tokens)])
            if len(job.tokens) == job.options.budget:
                scheduler.retire(job)
    return torch.stack([row for job in jobs for row in logits[job]])


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Measure the error against the reference's spread, wherever that is finite and bans no token."""
    usable = expected.float().abs() < 1e4
    if logits.shape != expected.shape or not usable.any():
        return torch.inf
    logits, expected = logits.float()[usable], expected.float()[usable]
    error = (logits - expected).square().mean().sqrt() / expected.std().clamp(min=1e-12)
    return float(error.nan_to_num(nan=torch.inf))


def is_reduced_precision(host: Host, seen: list[torch.Tensor]) -> bool:
    """Tell whether a pass rounds to less than float32, by the model and some tensors that it has made."""
    has_tf32 = host.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtypes = (host.model.dtype, *(tensor.dtype for tensor in seen if tensor.is_floating_point()))
    return has_tf32 or any(dtype.itemsize < 4 for dtype in dtypes)


def _fails(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception:
        return True
    return False


def _despite_one_shortage(action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return action()
