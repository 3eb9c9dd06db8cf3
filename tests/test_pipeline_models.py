"""Pipelines on models that read two media, and fill-mask on awkward texts."""

import io
import json

import numpy as np
import pytest
import transformers
from PIL import Image

from sparkinfer import OptionError, pipeline_udf
from tests import tiny
from tests.helpers import assert_same_labels, pipeline
from tests.recordings import encoded
from tests.test_pipelines import png
from tests.test_saving import results, rounded

pytestmark = pytest.mark.versions

LABELS = {"candidate_labels": ["shop", "dogs", "film"]}
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def two_towers(folder, network_class, preprocessor, **config):
    tokenizer = tiny.wordpiece(types=False)
    text = SIZES | {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 3, "max_position_embeddings": 66}
    network = network_class(network_class.config_class(text_config=text, projection_dim=32, **config))
    for part in (tiny.randomize(network), tokenizer, preprocessor):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("family", "task"), [("CLIP", "image-classification"), ("OwlViT", "object-detection")])
def test_a_model_of_images_and_text_reads_images(tmp_path, family, task):
    network = transformers.CLIPModel if family == "CLIP" else transformers.OwlViTForObjectDetection
    square = {"height": 32, "width": 32}
    preprocessor = getattr(transformers, f"{family}ImageProcessor")(size=square, crop_size=square)
    folder = two_towers(tmp_path, network, preprocessor, vision_config=SIZES | {"image_size": 32, "patch_size": 16})
    task, parameters = f"zero-shot-{task}", LABELS | ({} if family == "CLIP" else {"threshold": 0})
    [ours] = results(pipeline_udf(task, folder, parameters=parameters), [png(0)])
    assert ours
    assert_same_labels(ours, pipeline(task, folder)(Image.open(io.BytesIO(png(0))), **parameters))
    with pytest.raises(OptionError, match="needs labels"):
        pipeline_udf(task, folder)


def test_an_image_model_in_memory_takes_its_processor_as_the_tokenizer():
    network = tiny.randomize(transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **SIZES)))
    processor = transformers.ViTImageProcessor(size=32)
    [ours] = results(pipeline_udf("image-classification", network, tokenizer=processor), [png(0)])
    users = transformers.pipeline("image-classification", network, image_processor=processor, device="cpu")
    assert_same_labels(ours, users(Image.open(io.BytesIO(png(0)))))


def test_clap_reads_audio(tmp_path):
    shape = {"depths": [1, 1], "num_attention_heads": [1, 1], "patch_embeds_hidden_size": 16, "hidden_size": 32}
    extractor = transformers.ClapFeatureExtractor(truncation="rand_trunc", max_length_s=1)
    folder, task = (
        two_towers(tmp_path, transformers.ClapModel, extractor, audio_config=shape),
        "zero-shot-audio-classification",
    )
    samples = np.sin(np.arange(24_000, dtype=np.float32) / 9)
    [ours] = results(pipeline_udf(task, folder, parameters=LABELS), [encoded(samples, 48_000)])
    assert_same_labels(ours, pipeline(task, folder)(samples, **LABELS))


@pytest.fixture(scope="module")
def masked(encoder, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("masked"), tiny.wordpiece(types=True)
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    tiny.encoder(folder, "bert", "masked", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


def test_several_masks_give_their_candidates_in_turn(masked):
    texts = ["The [MASK] opens at [MASK].", "A [MASK] film."]
    two, one = (pipeline("fill-mask", masked)(text, top_k=2) for text in texts)
    assert results(pipeline_udf("fill-mask", masked, parameters={"top_k": 2}), texts) == rounded([two[0] + two[1], one])


def test_each_mask_of_a_long_text_is_filled_from_the_window_around_it(masked):
    text = "a " * 400 + "[MASK]" + " o" * 400 + " [MASK] e"
    udf = pipeline_udf("fill-mask", masked, parameters={"top_k": 1}, on_error="report")
    row, unmasked = results(udf, [text, "a " * 900])
    windows = ["a " * 28 + "[MASK]" + " o" * 28, "o " * 56 + "[MASK] e"]
    expected = [pipeline("fill-mask", masked)(window, top_k=1)[0] for window in windows]
    assert [(one["token"], one["score"]) for one in row["result"]] == [
        (one["token"], pytest.approx(one["score"], abs=1e-4)) for one in expected
    ]
    assert row["truncated"]
    assert all(one["sequence"].startswith("a " * 399) and one["sequence"].endswith(" e") for one in row["result"])
    assert "has no [MASK]" in unmasked["error"]


def test_a_short_text_without_a_mask_is_told_so(masked):
    [row] = results(pipeline_udf("fill-mask", masked, on_error="report"), ["no mask found here"])
    assert row["error"] == "The text has no [MASK] to fill."


def test_a_misspelt_or_misplaced_parameter_is_refused_at_the_call(masked):
    with pytest.raises(OptionError, match=r"no parameter 'topk'\. Did you mean 'top_k'"):
        pipeline_udf("fill-mask", masked, parameters={"topk": 1})
    with pytest.raises(OptionError, match="go in parameters="):
        pipeline_udf("fill-mask", masked, top_k=1)


def test_timestamps_that_are_asked_for_are_kept(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(["<pad>", *"|ABCDEF"])}))
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    config = transformers.Wav2Vec2Config(vocab_size=8, conv_dim=[8] * 7, **SIZES)
    tiny.randomize(transformers.Wav2Vec2ForCTC(config), 1.0).save_pretrained(tmp_path)
    samples, task = np.sin(np.arange(8000, dtype=np.float32) ** 2 / 9999), "automatic-speech-recognition"
    [ours] = results(pipeline_udf(task, tmp_path, parameters={"return_timestamps": "char"}), [encoded(samples, 16_000)])
    expected = pipeline(task, tmp_path)(samples, return_timestamps="char")["chunks"]
    assert [chunk["text"] for chunk in ours["chunks"]] == [chunk["text"] for chunk in expected] != []
    np.testing.assert_allclose(*([c["timestamp"] for c in side] for side in (ours["chunks"], expected)), atol=1e-4)


def test_features_of_a_long_text_are_refused_with_the_fix(masked):
    [row] = results(pipeline_udf("feature-extraction", masked, on_error="report"), ["a " * 900])
    assert "more than the model's 64 tokens. Pass parameters={'truncation': True}" in row["error"]
    [row] = results(pipeline_udf("feature-extraction", masked, parameters={"truncation": True}), ["a " * 900])
    assert len(row[0]) == 64
