"""Whisper on long audio, where stock's loop lets one row decide for the others."""

import pytest
import torch
import zoo
import zoo_media
from test_speech import long_clips, unpadded, whisper  # noqa: F401
from transformers.generation.logits_process import WhisperNoSpeechDetection

import hf_cb

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:strategy=")]
CONDITIONED = {"return_timestamps": True, "condition_on_prev_tokens": True, "language": "en"}
# Every window is unsure, so its probability of silence alone decides whether it is skipped.
UNSURE = {"temperature": 0.0, "logprob_threshold": 0.0, "max_new_tokens": 6}


@pytest.fixture
def model(whisper):  # noqa: F811
    return whisper


@pytest.fixture
def silences(monkeypatch):
    """The probabilities of silence that Whisper finds: a list for each batch of windows."""
    seen, original = [], WhisperNoSpeechDetection.__call__

    def noting(self, ids, scores):
        scores = original(self, ids, scores)
        if ids.shape[1] == self.begin_index:
            seen.append(self.no_speech_prob.tolist())
        return scores

    monkeypatch.setattr(WhisperNoSpeechDetection, "__call__", noting)
    return seen


def together(model, rows, **options):
    return model.generate(**zoo_media.collate(model, rows), strategy="continuous", **options)


def each_alone(model, rows, **options):
    return [model.generate(**row, **options)[0].long().tolist() for row in rows]


def with_a_silent_row(model, silences, **options):
    """The rows, of which only the first is silent, and the threshold that makes it so."""
    short = {name: value[..., : zoo_media.FRAMES] for name, value in long_clips()[0].items()}
    candidates = [short | {"input_features": short["input_features"] * k} for k in (-2, -1, 0, 3)]
    rows = [*candidates, *long_clips()[1:]]
    together(model, rows, **options, no_speech_threshold=1.0)
    first = silences[0]
    silences.clear()
    silent = max(range(len(candidates)), key=first.__getitem__)
    others = [row for row, p in zip(rows[4:], first[4:], strict=True) if p < first[silent]]
    return [rows[silent], *others], first[silent] * 0.999


@pytest.mark.parametrize("place", [0, 1])
def test_a_silent_row_changes_no_other(model, silences, place, either_path):
    options = CONDITIONED | UNSURE
    (silent, *rows), options["no_speech_threshold"] = with_a_silent_row(model, silences, **options)
    rows.insert(place, silent)
    output, expected = together(model, rows, **options), each_alone(model, rows, **options)
    assert output.dtype is torch.long and unpadded(output) == expected
    assert not expected[place] and max(map(len, expected)) > 6
    assert together(model, rows, **options, return_segments=True)["sequences"].dtype is torch.long


def test_silence_is_judged_as_alone_behind_prompts_of_unequal_width(model, silences):
    rows, options = long_clips(), CONDITIONED | UNSURE | {"no_speech_threshold": 1.0}
    together(model, rows, **options | {"max_new_tokens": (budgets := [2, 9, 5, 7])})
    ours = sorted(p for batch in silences for p in batch)
    silences.clear()
    for row, budget in zip(rows, budgets, strict=True):
        model.generate(**row, **options | {"max_new_tokens": budget})
    assert ours == pytest.approx(sorted(p for (p,) in silences), rel=1e-3)


@pytest.mark.filterwarnings("error:strategy=")
def test_a_length_limit_follows_each_rows_own_prompts(model):
    endless = [zoo_media.EOS, zoo.PAD, *model.generation_config.suppress_tokens]
    rows, options = long_clips(), CONDITIONED | {"max_length": 5, "suppress_tokens": endless}
    assert unpadded(together(model, rows, **options)) == each_alone(model, rows, **options)


def test_a_row_that_is_decoded_again_changes_no_other(model, silences):
    """With `top_k=1` a sample is greedy, so the rows can be compared."""
    options = CONDITIONED | UNSURE | {"temperature": (0.0, 0.8), "top_k": 1}
    rows, options["no_speech_threshold"] = with_a_silent_row(model, silences, **options)
    assert unpadded(together(model, rows, **options)) == each_alone(model, rows, **options)


def test_a_high_temperature_takes_the_past_only_from_its_own_row(model):
    options = CONDITIONED | UNSURE | {"temperature": (0.0, 0.8), "top_k": 1}
    rows, options["logprob_threshold"] = long_clips()[::-1], -1.5
    assert unpadded(together(model, rows, **options)) == each_alone(model, rows, **options)


def test_stocks_loop_is_as_it_was_without_the_flag(model):
    inputs = zoo_media.collate(model, long_clips()) | CONDITIONED | {"max_new_tokens": 6}
    registered = model.generate(**inputs)
    hf_cb.unregister()
    try:
        assert model.generate(**inputs).equal(registered)
    finally:
        hf_cb.register()
