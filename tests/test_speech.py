"""Whisper's own loop around `generate`, requests with audio, and the speech pipeline."""

import shutil
import wave

import numpy as np
import pytest
import torch
import transformers
import zoo
import zoo_media
from programs import run_here
from sources import alone, answers, assert_as_alone, continuous, rows_for, shared_model, tiny_model
from test_docs import snippets
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, pipeline

import hf_cb
from hf_cb import Request
from hf_cb.api import call

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("error:strategy=")]
LANGUAGES = {f"<|{code}|>": 80 + i for i, code in enumerate(["en", "de", "fr", "es"])}
FIRST_TIMESTAMP = 96


@pytest.fixture(scope="module")
def whisper():
    model = tiny_model("whisper")
    model.proj_out.weight.data[zoo_media.EOS] *= 2
    settings = {
        "eos_token_id": zoo_media.EOS,
        "is_multilingual": True,
        "lang_to_id": LANGUAGES,
        "task_to_id": {"transcribe": 90, "translate": 91},
        "prev_sot_token_id": 92,
        "no_timestamps_token_id": FIRST_TIMESTAMP - 1,
        "max_initial_timestamp_index": 4,
        "suppress_tokens": list(range(70, FIRST_TIMESTAMP)),
        "begin_suppress_tokens": list(range(2, 40)),
    }
    vars(model.generation_config).update(settings)
    return model


@pytest.fixture(scope="module")
def clips(whisper):
    return rows_for(whisper)


@pytest.fixture
def runs(monkeypatch):
    """The rows of each run of the engine."""
    seen, original = [], call.admit
    monkeypatch.setattr(call, "admit", lambda *a: seen.append(len(a[1])) or original(*a))
    return seen


def no_timestamps(whisper):
    """A trained model emits none unless it is asked to."""
    banned = [*whisper.generation_config.suppress_tokens, *range(FIRST_TIMESTAMP, zoo.VOCAB)]
    return {"suppress_tokens": banned}


def unpadded(rows):
    return [[token for token in row if token != zoo.PAD] for row in rows.tolist()]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "options", [{}, {"language": "de", "task": "translate"}, {"prompt_ids": [92, 5, 6]}], ids=str
)
def test_language_and_task_tokens(whisper, clips, options, either_path):
    if "prompt_ids" in options:
        options = {"prompt_ids": torch.tensor(options["prompt_ids"], device=zoo.DEVICE)}
    output = assert_as_alone(whisper, clips * 2, [7, 3] * 7, **options, **no_timestamps(whisper))
    assert output.stats.runner == "packed" and output.stats.peak_batch_size == 3


def test_a_language_for_each_row(whisper, clips):
    languages, options = ["fr", "en", "es"], no_timestamps(whisper) | {"max_new_tokens": 5}
    output = continuous(whisper, clips[:3], language=languages, **options)
    pairs = zip(clips, languages, strict=False)
    assert answers(output) == [alone(whisper, c, language=to, **options)[0] for c, to in pairs]


def test_seeded_samples_and_their_logprobs(whisper, clips):
    options = no_timestamps(whisper) | {"temperature": 0.8, "max_new_tokens": 5, "language": "en"}
    options |= {
        "do_sample": True,
        "num_return_sequences": 3,
        "output_logprobs": True,
        "top_logprobs": 2,
    }
    output = continuous(whisper, clips[:2], **options, seed=[1, 2])
    assert output.stats.prefill_tokens == 2 * (zoo_media.FRAMES // 2 + 4)
    assert len(set(map(tuple, answers(output)))) > 2 and output.top_tokens.shape[::2] == (6, 2)
    assert answers(continuous(whisper, clips[1:2], **options, seed=[2])) == answers(output)[3:]
    sequence, count = output.sequences[4], output.lengths[4]
    logits = whisper(clips[1]["input_features"], decoder_input_ids=sequence[None, :-1]).logits
    expected = (logits[0, 3:] / 0.8).log_softmax(-1).gather(1, sequence[4:, None])[:count, 0]
    torch.testing.assert_close(output.logprobs[4, :count], expected, atol=1e-3, rtol=1e-3)


def long_clips():
    draw, frames = torch.Generator().manual_seed(0), [150, 70, 200, 100]
    sounds = [torch.randn(1, zoo_media.MELS, n, generator=draw).to(zoo.DEVICE) for n in frames]
    return [{"input_features": s, "attention_mask": torch.ones_like(s[:, 0]).int()} for s in sounds]


@pytest.mark.sample(1)
@pytest.mark.parametrize("is_conditioned", [False, True])
def test_long_audio_refills_in_each_window(whisper, is_conditioned, runs):
    rows, budgets, progress = long_clips(), [6, 9, 5, 8], []
    options = {"return_timestamps": True, "condition_on_prev_tokens": is_conditioned}
    ours = {"return_dict_in_generate": False, "monitor_progress": progress.append}
    output = continuous(whisper, rows, max_new_tokens=budgets, **options, **ours)
    assert runs[0] == 4 and len(runs) == len(progress) > 2
    pairs = zip(rows, budgets, strict=True)
    expected = [
        whisper.generate(**row, max_new_tokens=n, **options)[0].tolist() for row, n in pairs
    ]
    assert unpadded(output) == expected


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"condition_on_prev_tokens": True},
        {"condition_on_prev_tokens": True, "logprob_threshold": -1.5, "temperature": 0.0},
        {"return_segments": True},
    ],
    ids=str,
)
def test_beams_over_long_audio(whisper, options):
    def tokens(result):
        return unpadded(result["sequences"] if isinstance(result, dict) else result)

    rows = long_clips()
    options = options | {"return_timestamps": True, "num_beams": 3, "max_new_tokens": 6}
    expected = [tokens(whisper.generate(**row, **options))[0] for row in rows]
    batch = zoo_media.collate(whisper, rows)
    assert tokens(whisper.generate(**batch, **options, strategy="continuous")) == expected


def test_the_scores_of_beams(whisper, clips):
    options = no_timestamps(whisper) | {"num_beams": 3, "max_new_tokens": 6, "language": "en"}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    expected = torch.cat([whisper.generate(**one, **options).sequences_scores for one in clips[:3]])
    batch = zoo_media.collate(whisper, clips[:3])
    output = whisper.generate(**batch, **options, strategy="continuous")
    torch.testing.assert_close(output.sequences_scores, expected, atol=1e-3, rtol=0)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "thresholds",
    [
        {"compression_ratio_threshold": 0.4},
        {"logprob_threshold": -1.0, "no_speech_threshold": 0.9},
    ],
    ids=str,
)
def test_the_temperature_fallback_gives_stocks_result(whisper, thresholds):
    options = {"temperature": (0.0, 0.6, 1.0), "max_new_tokens": 6, "return_timestamps": True}
    options |= zoo_media.collate(whisper, long_clips()) | thresholds
    torch.manual_seed(0)
    expected = whisper.generate(**options)
    torch.manual_seed(0)
    with pytest.warns(UserWarning) as notices:
        assert whisper.generate(**options, strategy="continuous").equal(expected)
    assert any("temperature fallback" in str(notice.message) for notice in notices)
    with pytest.raises(ValueError, match="cannot honour `seed`"):
        whisper.generate(**options, seed=[1, 2, 3, 4], strategy="continuous")


@pytest.mark.parametrize("beams", [1, 2])
def test_requests(whisper, clips, beams):
    defaults = no_timestamps(whisper) | {"max_new_tokens": 5, "task": "translate"}
    defaults["num_beams"] = beams
    owns = [{}, {"language": "fr"}, {"language": "de", "max_new_tokens": 2}, {"task": "transcribe"}]
    as_numpy = [{name: value.cpu().numpy() for name, value in clip.items()} for clip in clips]
    requests = [Request(clip, **own) for clip, own in zip(as_numpy, owns, strict=False)]
    requests += [Request(long_clips()[0]), Request(clips[0], return_timestamps=True), Request("Hi")]
    generator = hf_cb.ContinuousBatchGenerator(whisper, **defaults)
    *good, long, timed, text = generator.run(requests, ordered=True)
    assert [c.error for c in good] == [None] * 4 and generator.stats.peak_batch_size == 4 * beams
    for completion, clip, own in zip(good, clips, owns, strict=False):
        assert completion.tokens == alone(whisper, clip, **defaults | own)[0]
    assert "longer than one window" in long.error and "`return_timestamps`" in timed.error
    assert "has no `input_features`" in text.error


def test_requests_with_clips_of_any_length():
    model = shared_model("moonshine")
    rows, generator = rows_for(model), hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    tokens = [completion.tokens for completion in generator.run(map(Request, rows), ordered=True)]
    assert tokens == [alone(model, row, max_new_tokens=4)[0] for row in rows]


def test_a_request_keeps_the_audio_that_it_was_given():
    model = shared_model("moonshine")
    row, generator = rows_for(model)[0], hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    expected, _ = alone(model, row, max_new_tokens=4)
    generator.submit(Request(row))
    row["input_values"].neg_()
    assert next(generator.run([])).tokens == expected != alone(model, row, max_new_tokens=4)[0]


def sounds(*samples):
    draw = np.random.default_rng(0)
    return [draw.normal(size=count).astype(np.float32) for count in samples]


def listener(model, extractor):
    words = {f"w{i}": i for i in range(FIRST_TIMESTAMP - 1)}
    words["<|notimestamps|>"] = FIRST_TIMESTAMP - 1
    special = {"pad_token": "w0", "unk_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokenizer = transformers.WhisperTokenizer(vocab=words, merges=[], **special)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|notimestamps|>"]})
    parts = {"tokenizer": tokenizer, "feature_extractor": extractor, "device": zoo.DEVICE}
    return pipeline("automatic-speech-recognition", model, **parts)


@pytest.mark.parametrize(
    ("options", "first_run"),
    [({}, 4), ({"batch_size": 2}, 2), ({"return_timestamps": True}, 4), ({"chunk_length_s": 1}, 4)],
    ids=str,
)
@pytest.mark.parametrize("beams", [{"num_beams": 1}, {}], ids=["greedy", "its own beams"])
def test_the_pipeline_hands_over_all_its_clips(whisper, options, first_run, beams, runs):
    extractor = transformers.WhisperFeatureExtractor(zoo_media.MELS, hop_length=250, chunk_length=1)
    listen, audio = listener(whisper, extractor), sounds(8000, 3000, 10_000, 500)
    given = beams | {"max_new_tokens": 6, "language": "en"}
    given |= {} if "return_timestamps" in options else no_timestamps(whisper)
    expected = [listen(sound, generate_kwargs=given, **options) for sound in audio]
    assert listen(audio, generate_kwargs=given | {"strategy": "continuous"}, **options) == expected
    assert runs[0] == first_run and len({result["text"] for result in expected}) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("max_bytes", "first_run"), [(1 << 20, 3), (10_000, 2)])
def test_the_pipeline_with_long_audio(whisper, runs, max_bytes, first_run, monkeypatch):
    monkeypatch.setattr("hf_cb.integrations.speech_pipeline.MAX_BYTES", max_bytes)
    extractor = transformers.WhisperFeatureExtractor(zoo_media.MELS, hop_length=250, chunk_length=1)
    listen, audio = listener(whisper, extractor), sounds(30_000, 5000, 90_000, 41_000)
    given = {"num_beams": 1, "max_new_tokens": 5}
    expected = listen(audio, generate_kwargs=given, return_timestamps=True)
    given["strategy"] = "continuous"
    assert listen(audio, generate_kwargs=given, return_timestamps=True) == expected
    assert runs[0] == first_run


def test_the_pipeline_with_clips_of_any_length(runs):
    listen = listener(shared_model("moonshine"), transformers.Wav2Vec2FeatureExtractor())
    audio, given = sounds(4000, 1500, 9000), {"num_beams": 1, "max_new_tokens": 5}
    expected = listen(audio, generate_kwargs=given)
    assert listen(audio, generate_kwargs=given | {"strategy": "continuous"}) == expected
    assert runs == [3]


@pytest.mark.slow
def test_whisper_tiny_with_its_real_weights(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    name = "openai/whisper-tiny"
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32).to(zoo.DEVICE)
    time = np.arange(32_000) / 16_000
    audio = [np.sin(2 * np.pi * 440 * time * (1 + time)), *sounds(20_000), np.sin(900 * time) ** 9]
    process = AutoProcessor.from_pretrained(name)
    rows = [process(a, sampling_rate=16_000, return_tensors="pt").to(zoo.DEVICE) for a in audio]
    output = assert_as_alone(model, rows, [8, 4, 6], {"max_batch_size": 2}, language="en")
    assert output.stats.runner == "packed"
    listen, given = pipeline("automatic-speech-recognition", name), {"max_new_tokens": 8}
    expected = [listen(sound, generate_kwargs=dict(given)) for sound in audio]
    assert listen(audio, generate_kwargs=given | {"strategy": "continuous"}) == expected
    assert hf_cb.last_stats(listen.model).peak_batch_size > len(audio)  # it has beams


@pytest.mark.slow
def test_the_manual():
    names = {}
    for block in snippets("docs/encoders.md", "python"):
        exec(block, names)
    assert names["answers"][0] == names["tokenizer"].decode(names["output"][0], True)
    texts = names["processor"].batch_decode(names["tokens"], skip_special_tokens=True)
    assert texts == names["transcripts"]
    # The pipeline searches with beams by default, so its texts are others.
    assert names["results"] == names["listen"](names["clips"], generate_kwargs=names["options"])


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_the_example(tmp_path, capsys, runs):
    with wave.open(path := str(tmp_path / "silence.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(32_000))
    assert run_here("examples/transcribe.py", path, path, "--language", "en") is None
    assert capsys.readouterr().out.count(f"{path}\t") == 2 and runs[0] == 2
