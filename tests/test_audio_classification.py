"""Labels for recordings, beside the pipeline's."""

import numpy as np
import pytest
import transformers

from sparkinfer import ModelError, OptionError
from sparkinfer.audio import read_audio, wav_file
from sparkinfer.tasks import audio_classification
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from tests import tiny
from tests.helpers import assert_same_labels, pipeline, run, runner
from tests.pictures import SIZES

pytestmark = pytest.mark.versions

RATE = 16_000
AST_WINDOW = 5360
"""The samples in 32 frames of 25 ms, which start 10 ms apart."""
WHISPER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
FAMILIES = {
    "Wav2Vec2": ("ForSequenceClassification", SIZES | {"conv_dim": [8] * 7}, {}),
    "AST": ("ForAudioClassification", SIZES | {"max_length": 32}, {"max_length": 32}),
    "Whisper": ("ForAudioClassification", WHISPER | {"max_source_positions": 50}, {"chunk_length": 1}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, (head, config, steps) in FAMILIES.items():
        network = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(num_labels=4, **config))
        tiny.randomize(network).save_pretrained(folders[family])
        getattr(transformers, f"{family}FeatureExtractor")(**steps).save_pretrained(folders[family])
    return folders


def recording(samples, seed=0):
    return wav_file(np.sin(np.arange(samples) ** 2 / (9999 + 5000 * seed)) / 2)


def scores(labels):
    return np.array([row["score"] for row in sorted(labels, key=lambda row: row["label"])])


@pytest.mark.parametrize("family", FAMILIES)
def test_labels_are_the_pipelines(models, family):
    files = [recording(5000), recording(2000, 1), recording(5000, 2)]
    ours, theirs = run(Classification, models[family], files, top_k=4), pipeline("audio-classification", models[family])
    for row, content in zip(ours, files, strict=True):
        assert_same_labels(row["scores"], theirs(read_audio(content, RATE), top_k=4))


def test_a_long_recording_gives_the_mean_of_its_windows_a_few_at_a_time(models, monkeypatch):
    monkeypatch.setattr(audio_classification, "_WINDOWS_A_ROUND", 2)
    content, theirs = recording(2 * AST_WINDOW + 100), pipeline("audio-classification", models["AST"])
    samples = read_audio(content, RATE)
    windows = [scores(theirs(samples[start:][:AST_WINDOW], top_k=4)) for start in (0, AST_WINDOW, AST_WINDOW + 100)]
    _, ours = run(Classification, models["AST"], [recording(900), content], top_k=4)
    np.testing.assert_allclose(scores(ours["scores"]), np.average(windows, 0, [AST_WINDOW, AST_WINDOW, 100]), atol=1e-4)

    options = {"long_text": "truncate", "on_error": "report"}
    [cut] = run(Classification, models["AST"], [content], options=options)
    assert cut["truncated"]
    assert_same_labels([cut["result"]], theirs(samples)[:1])
    [refused] = run(Classification, models["AST"], [content], options=options | {"long_text": "error"})
    assert "longer than the model's window of 0.335 seconds" in refused["error"]


def test_bad_recordings_fail_alone(models):
    ours = runner(Classification, models["Wav2Vec2"], {"on_error": "report"})
    noise, good, short, empty = ours.run([b"not a sound", recording(400), recording(399), recording(0)]).to_pylist()
    assert "not a readable recording" in noise["error"]
    assert_same_labels([good["result"]], run(Classification, models["Wav2Vec2"], [recording(400)]))
    assert "shorter than 0.025 seconds" in short["error"]
    assert empty["error"]
    assert ours.run([b"only this"]).field("error").null_count == 0


def test_what_does_not_take_audio_says_so(models):
    with pytest.raises(ModelError, match="reads audio, which embedding_udf does not take"):
        runner(Embedding, models["AST"])
    with pytest.raises(OptionError, match="does not take audio"):
        runner(Classification, models["AST"], {"backend": "onnx"})
