"""Checkpoints as people have them: without a tokenizer, in shards, with code, or without some weights."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from sparkinfer import ModelError, OptionError, classification_udf, embedding_udf, generation_udf, pipeline_udf
from sparkinfer.mlflow import log_model
from sparkinfer.models.json_files import update_json
from sparkinfer.runner import saving
from sparkinfer.spark.model_udf import as_udf
from tests.helpers import generate
from tests.mock_hub import serving
from tests.test_saving import TEXTS, results

pytestmark = pytest.mark.versions


@pytest.fixture
def model(encoder):
    return encoder("bert", "sequence")


@pytest.fixture
def run_folder(model, tmp_path):
    """As a Trainer leaves it."""
    shutil.copytree(model, tmp_path / "run/checkpoint-5", ignore=shutil.ignore_patterns("*token*"))
    return tmp_path / "run"


@pytest.mark.parametrize("tokenizer", ["folder", "hub", "object"])
@pytest.mark.parametrize("checkpoint", ["folder", "hub", "object"])
def test_any_checkpoint_takes_any_tokenizer(model, run_folder, tmp_path, monkeypatch, checkpoint, tokenizer):
    tokenizers = {"folder": model, "hub": "org/base", "object": transformers.AutoTokenizer.from_pretrained(model)}
    name, where = {"folder": run_folder, "hub": "org/run"}.get(checkpoint), {"subfolder": "checkpoint-5"}
    if checkpoint == "object":
        name, where = transformers.AutoModelForSequenceClassification.from_pretrained(model), {}
    with serving({"org/run": run_folder, "org/base": model}, monkeypatch) as server:
        udf = classification_udf(name, tokenizer=tokenizers[tokenizer], **where)
    assert not [path for _, path, _ in server.requests if path.startswith("/org/base") and "safetensors" in path]
    saving.save(udf.job, tmp_path / "saved", always_weights=False)
    assert results(udf) == results(as_udf(saving.load(tmp_path / "saved"))) == results(classification_udf(model))


def test_a_tokenizer_replaces_the_models_own_and_is_part_of_its_identity(model, store, tmp_path, monkeypatch):
    other = shutil.copytree(model, tmp_path / "other")
    update_json(other / "tokenizer_config.json", {"model_max_length": 5})
    own, expected = classification_udf(model), results(classification_udf(other))
    assert expected != results(own)
    with serving(model, monkeypatch):
        for name in (model, "org/model", log_model(own, "own-tokenizer").model_uri):
            udf = classification_udf(name, tokenizer=other)
            assert results(udf) == expected
            assert udf.job.version != classification_udf(name).job.version


@pytest.mark.parametrize(("family", "other"), [("bert", "xlm-roberta"), ("xlm-roberta", "bert")])
def test_the_tokenizer_of_a_model_with_another_vocabulary_is_refused(encoder, family, other):
    with pytest.raises(ModelError, match=r"has \d+ tokens, and .* was trained with \d+"):
        classification_udf(encoder(family, "sequence"), tokenizer=encoder(other, "sequence"))


def test_a_missing_tokenizer_or_subfolder_is_named(model, run_folder, monkeypatch):
    with pytest.raises(ModelError, match=r"no tokenizer files. Pass tokenizer="):
        classification_udf(run_folder / "checkpoint-5")
    with pytest.raises(ModelError, match=r"no tokenizer files. Name another|Cannot load a tokenizer"):
        classification_udf(model, tokenizer=run_folder / "checkpoint-5")
    with serving(run_folder, monkeypatch):
        for name in (run_folder, "org/run"):
            with pytest.raises(ModelError, match=r"no config\.json.* subfolder="):
                classification_udf(name)
            with pytest.raises(ModelError, match="checkpoint-6"):
                classification_udf(name, subfolder="checkpoint-6")
    with pytest.raises(ModelError, match="outside the model's folder"):
        classification_udf(run_folder, subfolder="../other")
    with pytest.raises(OptionError, match="tokenizer must be"):
        classification_udf(model, tokenizer=5)


def test_shards_are_downloaded_under_the_names_in_the_index(model, tmp_path, monkeypatch):
    folder = shutil.copytree(model, tmp_path / "model")
    shard = (folder / "model.safetensors").rename(folder / "model.safetensors-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "pytorch_model.bin").write_text("the same weights again")
    with serving(folder, monkeypatch) as server:
        assert results(classification_udf("org/shards")) == results(classification_udf(model))
    assert not [path for _, path, _ in server.requests if path.endswith(".bin")]


def without(model, target, *endings):
    folder = shutil.copytree(model, target)
    weights = load_file(model / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if not name.endswith(endings)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_pegasus_rebuilds_its_positions(translator, tmp_path):
    folder = without(translator("pegasus"), tmp_path / "model", "embed_positions.weight")
    assert results(generation_udf(folder, max_new_tokens=8)) == generate(folder, TEXTS, max_new_tokens=8)


def test_wav2vec2_needs_its_head_but_not_what_only_training_reads(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, num_conv_pos_embedding_groups=2, **sizes)
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(whole := tmp_path / "whole")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(whole)
    udfs = [
        pipeline_udf("audio-classification", folder)
        for folder in (whole, without(whole, tmp_path / "as-published", "masked_spec_embed"))
    ]
    [silence] = udfs[0].job.task().known_good(1)
    assert results(udfs[0], silence) == results(udfs[1], silence)
    with pytest.raises(ModelError, match=r"head: classifier\.weight would be random"):
        pipeline_udf("audio-classification", without(whole, tmp_path / "raw", "masked_spec_embed", "classifier.weight"))


OWN_CODE = """
import transformers
from safetensors.torch import load_file


class OwnConfig(transformers.BertConfig):
    model_type = "own"


class OwnModel(transformers.BertModel):
    config_class = OwnConfig

    @classmethod
    def from_pretrained(cls, folder, config=None, **ignored):
        model = cls(config)
        model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)
        return model
"""


def test_remote_code_that_gives_no_loading_report_runs_and_is_still_checked(encoder, tmp_path):
    folder = shutil.copytree(encoder("bert", "embedding"), tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    update_json(folder / "config.json", {"model_type": "own", "auto_map": classes})
    ours = results(embedding_udf(folder, trust_remote_code=True))
    np.testing.assert_allclose(ours, results(embedding_udf(encoder("bert", "embedding"))), atol=1e-4)
    with pytest.raises(ModelError, match=r"word_embeddings\.weight would be random"):
        embedding_udf(without(folder, tmp_path / "part", "word_embeddings.weight"), trust_remote_code=True)


def test_a_model_that_cannot_run_on_the_driver_is_not_left_with_batches_of_one(encoder, tmp_path, monkeypatch):
    def needs_a_gpu(*_, **__):
        raise NotImplementedError("Could not run 'flash_attn::_flash_attn_varlen_forward' with arguments from 'CPU'")

    monkeypatch.setattr(transformers.BertModel, "forward", needs_a_gpu)
    udf = embedding_udf(shutil.copytree(encoder("bert", "embedding"), tmp_path / "model"))
    assert udf.job.task().spec.ignores_padding
