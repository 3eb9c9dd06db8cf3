"""A PEFT adapter that comes without its base. The oracle is the adapted network that was saved."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from sparkinfer import ModelError, classification_udf, embedding_udf, generation_udf, ner_udf, pipeline_udf
from sparkinfer.mlflow import log_model
from sparkinfer.models.json_files import update_json
from sparkinfer.runner import saving
from sparkinfer.runner.job import plan_own_task
from sparkinfer.spark.model_udf import as_udf
from tests import tiny
from tests.mock_hub import COMMIT, serving
from tests.test_embedding import saved
from tests.test_saving import TEXTS, results

pytestmark = pytest.mark.versions

CLASSIFIER = transformers.AutoModelForSequenceClassification
ATTENTION = {"target_modules": ["query", "value"]}


def train(network, folder, **lora):
    """Saves a trained-looking adapter alone."""
    adapted = tiny.randomize(peft.get_peft_model(network, peft.LoraConfig(r=2, **lora)), 0.3)
    adapted.save_pretrained(folder)
    return adapted


def classifier(base, folder, labels=5):
    network = CLASSIFIER.from_pretrained(base, num_labels=labels, ignore_mismatched_sizes=True)
    return train(network, folder, task_type="SEQ_CLS", **ATTENTION)


@torch.inference_mode()
def assert_classifies_as(udf, network, tokenizer, texts=TEXTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    scores = [network(**tokenizer(text, return_tensors="pt")).logits.softmax(1).max().item() for text in texts]
    np.testing.assert_allclose([row["score"] for row in results(udf, texts)], scores, atol=1e-4)


@pytest.mark.parametrize(("family", "head"), [("bert", "embedding"), ("bert", "sequence"), ("roberta", "masked")])
def test_an_adapter_brings_a_head_of_its_own_size(encoder, tmp_path, family, head):
    base = encoder(family, head)
    network = classifier(base, tmp_path)
    udf = classification_udf(tmp_path)
    assert udf.model_info["backend"] == "packed"
    assert_classifies_as(udf, network, base)
    assert plan_own_task(tmp_path, {}).task_type.name == "classification"
    with pytest.raises(ModelError, match="trained for sequence classification, not for token classification"):
        ner_udf(tmp_path)


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"trainable_token_indices": [5, 6, 7]}])
def test_other_kinds_of_adapter_merge_too(encoder, tmp_path, lora):
    base = encoder("distilbert", "masked")
    network = train(CLASSIFIER.from_pretrained(base), tmp_path, task_type="SEQ_CLS", target_modules=["q_lin"], **lora)
    texts = [*TEXTS, transformers.AutoTokenizer.from_pretrained(base).decode([5, 6, 7])]
    assert_classifies_as(classification_udf(tmp_path), network, base, texts)


def test_an_adapter_brings_its_labels_and_its_added_tokens(encoder, tmp_path):
    base, labels = encoder("bert", "embedding"), {0: "cold", 1: "warm"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["shopfront", "dogsled"])
    network = CLASSIFIER.from_pretrained(base, id2label=labels, label2id={"cold": 0, "warm": 1})
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network = train(network, tmp_path, task_type="SEQ_CLS", **ATTENTION)
    tokenizer.save_pretrained(tmp_path)
    texts = ["A shopfront opens.", "The dogsled."]
    assert_classifies_as(classification_udf(tmp_path), network, tmp_path, texts)
    network.config.save_pretrained(tmp_path)
    assert_classifies_as(classification_udf(tmp_path), network, tmp_path, texts)
    assert {row["label"] for row in results(classification_udf(tmp_path), texts)} <= {"cold", "warm"}


def test_an_adapter_on_the_hub_is_pinned_with_its_base_and_opens_without_it(encoder, store, tmp_path, monkeypatch):
    base, adapter = encoder("bert", "embedding"), tmp_path / "adapter"
    network = classifier(base, adapter)
    update_json(adapter / "adapter_config.json", {"base_model_name_or_path": "org/base", "revision": "v2"})
    with serving({"org/adapter": adapter, "org/base": base}, monkeypatch) as server:
        udf = classification_udf("org/adapter")
    assert "/org/base/resolve/v2/config.json" in [path for _, path, _ in server.requests]
    assert udf.model_info["revision"] == COMMIT
    saving.save(udf.job, tmp_path / "saved", always_weights=False)
    logged = classification_udf(log_model(udf, "adapter").model_uri, cache_dir=tmp_path / "empty")
    for again in (udf, as_udf(saving.load(tmp_path / "saved", tmp_path / "empty")), logged):
        assert_classifies_as(again, network, base)


def test_a_change_to_the_base_is_noticed_and_a_lost_base_is_named(encoder, tmp_path):
    base = shutil.copytree(encoder("bert", "embedding"), tmp_path / "base")
    classifier(base, tmp_path / "adapter")
    update_json(tmp_path / "adapter/adapter_config.json", {"base_model_name_or_path": "../base"})
    before = classification_udf(tmp_path / "adapter")
    tiny.randomize(transformers.AutoModel.from_pretrained(base), 0.2).save_pretrained(base)
    after = classification_udf(tmp_path / "adapter")
    assert results(after) != results(before)
    assert after.job.version != before.job.version
    shutil.rmtree(base)
    with pytest.raises(ModelError, match=r"base model is out of reach. Set base_model_name_or_path"):
        classification_udf(tmp_path / "adapter")


def test_an_adapter_that_lacks_the_head_is_refused(encoder, tmp_path):
    train(CLASSIFIER.from_pretrained(encoder("bert", "embedding")), tmp_path, **ATTENTION)
    with pytest.raises(ModelError, match=r"classifier\.weight would be random"):
        classification_udf(tmp_path)


def test_an_embedders_adapter_keeps_the_pooling_of_its_base(encoder, tmp_path):
    saved(tmp_path / "base", encoder("bert", "embedding"))
    network = transformers.AutoModel.from_pretrained(tmp_path / "base")
    merged = train(network, tmp_path / "adapter", task_type="FEATURE_EXTRACTION", **ATTENTION).merge_and_unload()
    merged.save_pretrained(shutil.copytree(tmp_path / "base", tmp_path / "merged"))
    expected = SentenceTransformer(str(tmp_path / "merged"), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(results(embedding_udf(tmp_path / "adapter")), expected, atol=1e-4)


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_an_adapter_may_part_a_generators_tied_embeddings(encoder, tmp_path, lora):
    base = encoder("llama", "causal", tie_word_embeddings=True)
    network = train(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path, task_type="CAUSAL_LM", **lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    expected = [network.generate(input_ids=ids, max_new_tokens=6)[0, ids.shape[1] :] for ids in prompts]
    ours = results(generation_udf(tmp_path, max_new_tokens=6, backend="transformers"))
    assert ours == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_an_image_classifiers_adapter_runs_in_a_pipeline(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    tiny.randomize(transformers.ViTModel(transformers.ViTConfig(image_size=32, **shape))).save_pretrained(
        tmp_path / "b"
    )
    (tmp_path / "b/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    network = transformers.ViTForImageClassification.from_pretrained(tmp_path / "b", num_labels=4)
    network = train(network, tmp_path / "a", target_modules=["projection"], modules_to_save=["classifier"])
    (image := Image.new("RGB", (32, 32), "red")).save(tmp_path / "red.png")
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "b")(image, return_tensors="pt")
    [ours] = results(pipeline_udf("image-classification", tmp_path / "a"), [(tmp_path / "red.png").read_bytes()])
    expected = network(**pixels).logits.softmax(1)[0].sort(descending=True).values.tolist()
    np.testing.assert_allclose([row["score"] for row in ours], expected, atol=1e-4)
