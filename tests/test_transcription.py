"""transcription_udf on real and tiny models, against transformers."""

import json

import numpy as np
import pytest
import transformers

from sparkinfer import ModelError, OptionError, transcription_udf
from sparkinfer.audio import wav_file
from sparkinfer.backends.base import Placement
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.pipeline import Pipeline
from sparkinfer.tasks.transcription import Transcription
from tests import tiny
from tests.helpers import collected, pipeline, run
from tests.recordings import encoded, noise, spoken, tone

WHISPER, RECOGNITION = "openai/whisper-tiny", "automatic-speech-recognition"
ENGLISH, SPANISH = spoken("english"), spoken("spanish")
GREEDY = {"num_beams": 1}


def silence(seconds):
    return np.zeros(int(seconds * 16_000), np.float32)


def transcribe(*sounds, model=WHISPER, **arguments):
    return run(
        Transcription, model, [encoded(sound) if len(sound) else wav_file(sound) for sound in sounds], **arguments
    )


@pytest.fixture(scope="module")
def reference():
    return pipeline(RECOGNITION, WHISPER)


@pytest.fixture(scope="module")
def clips():
    return transcribe(ENGLISH, SPANISH, on="packed")


@pytest.mark.versions
def test_clips_read_as_in_transformers_each_in_its_own_language(reference, clips):
    expected = [reference(sound, generate_kwargs=GREEDY)["text"].strip() for sound in (ENGLISH, SPANISH)]
    assert clips == [{"text": expected[0], "language": "en"}, {"text": expected[1], "language": "es"}]
    assert "ticket" in expected[0]


def test_timestamps_and_a_given_language_are_as_in_transformers(reference):
    expected = reference(ENGLISH, return_timestamps=True, generate_kwargs=GREEDY | {"language": "en"})["chunks"]
    [ours] = transcribe(ENGLISH, language="English", timestamps=True)
    assert [(one["text"], one["start"], one["end"]) for one in ours["segments"]] == [
        (one["text"].strip(), *one["timestamp"]) for one in expected
    ]
    assert len(expected) > 1


@pytest.mark.versions
def test_the_general_backend_gives_the_same_transcript(clips):
    assert transcribe(SPANISH, options={"backend": "transformers"}, on="transformers") == clips[1:]


def test_fast_precision_hears_the_same_words():
    [row] = transcribe(ENGLISH, options={"precision": "fast"}, on="packed")
    assert row["language"] == "en"
    assert "remember to bring your ticket" in row["text"]


def test_a_long_recording_is_heard_to_its_end_with_times_from_its_start():
    [row] = transcribe(np.concatenate([ENGLISH, silence(70), ENGLISH]), timestamps=True)
    first, second = (one for one in row["segments"] if "ticket" in one["text"])
    assert second["end"] - first["end"] == pytest.approx(70 + len(ENGLISH) / 16_000, abs=1)
    assert all(not 8 < one["start"] < 76 for one in row["segments"])
    assert row["text"] == " ".join(one["text"] for one in row["segments"])


def test_silence_noise_and_clicks_give_no_words():
    clicks = silence(4)
    clicks[::9000] = 0.5
    burst = np.concatenate([silence(2), noise(1), silence(2)])
    rows = transcribe(silence(3), silence(0), noise(5), tone(4), clicks, burst, noise(0.15), language="en")
    assert [row["text"] for row in rows] == [""] * 7


@pytest.mark.parametrize(("language", "code"), [("de", "de"), ("German", "de"), ("fra", "fr"), ("pt-BR", "pt")])
def test_a_language_is_named_by_a_code_or_in_english(language, code):
    assert transcribe(silence(1), language=language) == [{"text": "", "language": code}]


def test_an_english_only_model_takes_no_other_language():
    model = "openai/whisper-tiny.en"
    [row] = transcribe(ENGLISH, model=model, on="packed")
    assert row["language"] == "en"
    assert "remember to bring your ticket" in row["text"]
    with pytest.raises(OptionError, match="only English"):
        transcription_udf(model, language="fr")


def test_mistakes_are_refused_at_the_call(ctc, encoder):
    with pytest.raises(ModelError, match="Choose a speech recognition model"):
        transcription_udf(encoder("bert", "sequence"))
    with pytest.raises(OptionError, match="Did you mean 'german'"):
        transcription_udf(WHISPER, language="germen")
    with pytest.raises(OptionError, match="timestamps must be bool"):
        transcription_udf(WHISPER, timestamps="word")
    with pytest.raises(OptionError, match="Leave language out"):
        transcription_udf(ctc, language="en")


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(["<pad>", *"|ABCDEF"])}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(vocab_size=8, conv_dim=[8] * 7, **sizes)
    network = tiny.randomize(transformers.Wav2Vec2ForCTC(config), 1.0)
    network.lm_head.weight.data[1] = -network.lm_head.weight.data[2:].mean(0)
    network.save_pretrained(folder)
    return folder


def test_a_ctc_model_gives_its_words_with_their_times(ctc):
    expected = pipeline(RECOGNITION, ctc)(ENGLISH, return_timestamps="word")["chunks"]
    [row] = transcribe(ENGLISH, model=ctc, timestamps=True)
    assert row["text"] == " ".join(one["text"] for one in expected) != ""
    times = [(one["start"], one["end"]) for one in row["segments"]]
    np.testing.assert_allclose(times, [one["timestamp"] for one in expected], atol=1e-6)


@pytest.mark.parametrize(("task", "arguments"), [(Transcription, {}), (Pipeline, {"task": RECOGNITION})])
def test_a_ctc_model_is_never_given_more_than_30_seconds_nor_silence(ctc, monkeypatch, task, arguments):
    lengths, encoder = [], transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2FeatureEncoder
    forward = encoder.forward
    monkeypatch.setattr(encoder, "forward", lambda self, x: lengths.append(x.shape[1]) or forward(self, x))
    sound = np.tile(ENGLISH, 8)
    job = plan(task, ctc, {}, **arguments)
    long, silent = Runner(job, Placement()).run([encoded(sound), encoded(silence(3))]).to_pylist()
    assert max(lengths) <= 30 * 16_000 < len(sound) <= sum(lengths)
    assert (bool(long["text"]), silent["text"]) == (True, "")


def test_long_text_may_cut_or_refuse_a_long_recording(ctc):
    sound = np.tile(ENGLISH, 4)
    [first] = transcribe(sound[: 30 * 16_000], model=ctc)
    [cut] = transcribe(sound, model=ctc, options={"long_text": "truncate", "on_error": "report"})
    assert cut == {"result": first, "error": None, "truncated": True}
    [refused] = transcribe(sound, model=ctc, options={"long_text": "error", "on_error": "report"})
    assert "longer than 30 seconds" in refused["error"]


@pytest.mark.versions
def test_a_pipeline_object_brings_its_settings(ctc):
    whole = pipeline(RECOGNITION, ctc, chunk_length_s=10)
    assert transcribe(SPANISH, model=whole) == transcribe(SPANISH, model=ctc)


def test_through_spark_with_a_null_a_bad_file_and_paths(spark, ctc):
    files = [encoded(ENGLISH, container="matroska", codec="pcm_f32le"), None, b"not a sound"]
    frame = spark.createDataFrame([(file, "call.wav") for file in files], "content binary, path string").coalesce(1)
    udf = transcription_udf(ctc, timestamps=True, on_error="report")
    good, null, bad = collected(frame.select(udf("content")))
    assert good["result"] == transcribe(ENGLISH, model=ctc, timestamps=True)[0]
    assert null["result"] == {"text": None, "language": None, "segments": None}
    assert "not a readable recording" in bad["error"]
    with pytest.raises(Exception, match=r"spark\.read\.format\('binaryFile'\)"):
        frame.select(udf("path")).collect()
