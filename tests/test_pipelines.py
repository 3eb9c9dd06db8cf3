"""Any pipeline, and models that are already in memory."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pyspark import cloudpickle
from sentence_transformers import SentenceTransformer

from sparkinfer import (
    OptionError,
    classification_udf,
    embedding_udf,
    generation_udf,
    ner_udf,
    pipeline_udf,
    translation_udf,
)
from tests.helpers import assert_same_entities, assert_same_labels, collected, pipeline
from tests.recordings import encoded
from tests.test_embedding import saved
from tests.test_generation import causal, continuations
from tests.test_saving import TEXTS, results
from tests.tiny import randomize


def png(seed, size=(40, 30)):
    pixels = np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, num_labels=4, **shape)
    randomize(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    return folder


def test_images_come_from_binary_files_and_bad_ones_fail_alone(spark, vision, tmp_path):
    Image.new("1", (10_000, 9_000)).save(huge := io.BytesIO(), "PNG")
    files = [png(0), png(1, (9, 70)), b"not an image", png(2)[:200], huge.getvalue()]
    for i, content in enumerate(files):
        (tmp_path / f"{i}.png").write_bytes(content)
    udf = pipeline_udf("image-classification", vision, parameters={"top_k": 2}, on_error="report")
    rows = collected(spark.read.format("binaryFile").load(str(tmp_path)).orderBy("path").select(udf("content")))
    for row, content in zip(rows, files[:2], strict=False):
        assert_same_labels(
            row["result"], pipeline("image-classification", vision)(Image.open(io.BytesIO(content)), top_k=2)
        )
    assert ["not a whole image" in row["error"] for row in rows[2:4]] == [True, True]
    assert "limit of 80,000,000 pixels" in rows[4]["error"]


def test_a_task_without_a_built_in_schema_needs_one(spark, vision):
    with pytest.raises(OptionError, match=r"no built-in schema for 'image-feature-extraction'\. Pass schema="):
        pipeline_udf("image-feature-extraction", vision)
    udf = pipeline_udf("image-feature-extraction", vision, "array<array<array<float>>>")
    reference = pipeline("image-feature-extraction", vision)
    expected = [reference(Image.open(io.BytesIO(png(seed)))) for seed in range(2)]
    np.testing.assert_allclose(results(udf, [png(0), png(1)]), expected, atol=1e-4)
    with pytest.raises(OptionError, match="names 'name', but the pipeline gives struct<label str, score float>"):
        results(
            pipeline_udf("image-classification", vision, "array<struct<name string>>", on_error="null"),
            [png(0)],
        )


def test_audio_is_decoded_and_resampled(tmp_path):
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_labels=3,
    )
    randomize(transformers.Wav2Vec2ForSequenceClassification(config)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    tones, files = [np.sin(np.arange(rate // 2) * 2000 / rate).astype("f") / 2 for rate in (16000, 44100)], []
    for tone in tones:
        files.append(encoded(np.stack([tone, tone], 1), len(tone) * 2, layout="stereo"))
    same_rate, resampled, bad = results(pipeline_udf("audio-classification", tmp_path, on_error="null"), [*files, b"?"])
    expected = pipeline("audio-classification", tmp_path)(tones[0])
    assert_same_labels(same_rate, expected)
    assert_same_labels(resampled, expected, 0.02)
    assert bad is None


def test_a_text_pipeline_matches_and_reports_a_row_that_it_refuses(encoder, tmp_path):
    model = encoder("bert", "masked")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, mask_token="[UNK]")
    reference = pipeline("fill-mask", model, tokenizer=tokenizer, top_k=2)
    texts = ["The [UNK] opens.", "Who wrote the [UNK] at nine?"]
    *rows, unmasked, blank = results(pipeline_udf("fill-mask", reference, on_error="report"), [*texts, "Zebras.", " "])
    for row, expected in zip(rows, map(reference, texts), strict=True):
        assert row["result"] == [item | {"score": pytest.approx(item["score"], abs=1e-4)} for item in expected]
    assert "has no [UNK] to fill" in unmasked["error"]
    assert blank["result"] is None


def test_names_that_have_a_factory_go_to_it(encoder, translator):
    udf = pipeline_udf("translation_fr_to_de", translator("t5"), parameters={"num_beams": 2})
    assert udf.model_info == translation_udf(translator("t5"), "fr", "de", num_beams=2).model_info | {
        "options": udf.model_info["options"]
    }
    assert results(udf) == results(translation_udf(translator("t5"), "fr", "de", num_beams=2))
    udf = pipeline_udf("ner", encoder("bert", "token"), parameters={"aggregation_strategy": "simple"})
    assert (udf.model_info["backend"], udf.model_info["options"]["aggregation"]) == ("packed", "simple")


def test_a_pipelines_task_settings_carry_over_but_not_its_batch_size(encoder):
    tagger = pipeline(
        "ner", encoder("bert", "token"), aggregation_strategy="simple", ignore_labels=["PER"], batch_size=2
    )
    udf = ner_udf(tagger)
    assert_same_entities(results(udf), tagger(TEXTS))
    assert (udf.model_info["backend"], udf.model_info["options"]["batch_size"]) == ("packed", None)
    assert ner_udf(tagger, "max").model_info["options"]["aggregation"] == "max"
    classifier = pipeline("text-classification", encoder("bert", "sequence"), top_k=None, function_to_apply="none")
    for row, expected in zip(results(classification_udf(classifier)), classifier(TEXTS), strict=True):
        assert_same_labels(row["scores"], expected)


def test_a_pipelines_generation_settings_carry_over(encoder):
    settings = {"max_new_tokens": 5, "repetition_penalty": 1.8}
    model = causal(encoder, "gpt2")
    assert results(generation_udf(pipeline("text-generation", model, **settings))) == continuations(
        model, TEXTS, **settings
    )


def test_a_model_that_is_being_trained_is_saved_as_it_stands(encoder):
    folder = encoder("distilbert", "sequence")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    before = classification_udf(network, tokenizer=tokenizer)
    with torch.no_grad():
        network.classifier.bias[0] += 100
    assert {row["label"] for row in results(classification_udf(network, tokenizer=tokenizer))} == {"no"}
    assert results(before) == results(classification_udf(folder))
    assert network.training
    assert len(cloudpickle.dumps(before.func)) < 10_000
    with pytest.raises(OptionError, match="needs its tokenizer"):
        classification_udf(network)


def test_a_sentence_transformer_in_memory_keeps_its_modules(encoder, tmp_path):
    model = SentenceTransformer(str(saved(tmp_path, encoder("bert", "embedding"), "cls")), device="cpu")
    np.testing.assert_allclose(results(embedding_udf(model)), model.encode(TEXTS), atol=1e-5)
