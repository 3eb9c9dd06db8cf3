"""Holds the table of docs/models.md, on tiny models that have each real model's configuration but for its sizes.

popular_models.jsonl has the configurations, without what only training reads and with long lists cut short. The
`source` of each says whether it was copied from the Hub.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

import sparkinfer
from sparkinfer.models.json_files import update_json
from sparkinfer.models.loading import save_network
from tests import tiny
from tests.test_decoder_rerankers import TEMPLATE

HERE = Path(__file__).parent
PAGE = (HERE.parent / "docs/models.md").read_text(encoding="utf-8")
TABLE = re.findall(r"^\| `([\w.-]+/[\w.-]+)` \| `(\w+)`(?:, ([\w-]+))? \| (\w+) \|(.*)\|$", PAGE, re.M)
MODELS = {model["name"]: model for model in map(json.loads, (HERE / "popular_models.jsonl").read_text().splitlines())}

SIZES = {
    "hidden_size|dim|d_model|n_embd|pooler_hidden_size|projection_dim": 16,
    "intermediate_size|hidden_dim|d_ff|.*_ffn_dim": 24,
    "(num|n|num_hidden|num_decoder|encoder|decoder)_layers?": 2,
    "(num|n|.*_attention)_heads?": 2,
    "num_key_value_heads": 1,
    "head_dim|d_kv": 8,
    "conv_dim": [8] * 7,
}
ARGUMENTS = {
    "zero_shot_udf": {"labels": ["a", "b"]},
    "translation_udf": {"source_lang": "en", "target_lang": "fr"},
}
PREPROCESSORS = {
    "vit": "ViTImageProcessor",
    "clip": "CLIPImageProcessor",
    "whisper": "WhisperFeatureExtractor",
    "wav2vec2": "Wav2Vec2FeatureExtractor",
}


def shrunk(settings, vocabulary):
    """A token's id that is past the smaller vocabulary wraps around."""

    def shrink(name, value):
        if name.endswith("_config") and isinstance(value, dict):
            return shrunk(value, vocabulary)
        if re.search("_ids?$|_tokens$", name) and isinstance(value, int | list):
            return (np.array(value) % vocabulary).tolist() if None not in np.ravel(value) else value
        sizes = SIZES | {".*vocab_size(?<!type_vocab_size)": vocabulary}
        return next((size for names, size in sizes.items() if re.fullmatch(names, name)), value)

    return {name: shrink(name, value) for name, value in settings.items()}


def tokenizer_for(model, folder):
    if family := {"marian": "marian", "m2m_100": "nllb"}.get(model["config"]["model_type"]):
        return tiny.translator_tokenizer(folder, family, ())
    tokenizer = tiny.roberta_style("bytes")
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.model_max_length = 512
    tokenizer.chat_template = TEMPLATE if model.get("scores_tokens") else None
    return tokenizer


def write_tiny(model, folder):
    tokenizer = tokenizer_for(model, folder)
    tokenizer.save_pretrained(folder)
    config = shrunk(model["config"], len(tokenizer))
    update_json(folder / "config.json", config)
    if config["model_type"] == "model2vec":
        save_file({"embeddings": np.ones((len(tokenizer), 16), np.float32)}, folder / "model.safetensors")
        return
    if not hasattr(transformers, config["architectures"][0]):
        pytest.skip(f"This transformers has no {config['model_type']}.")
    network = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.from_pretrained(folder))
    save_network(network, folder / "weights")
    (folder / "weights/model.safetensors").rename(folder / "model.safetensors")
    if "generation" in model:
        update_json(folder / "generation_config.json", shrunk(model["generation"], len(tokenizer)))
    if preprocessor := PREPROCESSORS.get(config["model_type"]):
        getattr(transformers, preprocessor)().save_pretrained(folder)
    if "pooling" in model:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        update_json(folder / "1_Pooling/config.json", {"pooling_mode": model["pooling"]})


def test_the_table_lists_every_stored_model():
    assert sorted(row[0] for row in TABLE) == sorted(MODELS)


@pytest.mark.parametrize(("name", "factory", "task", "backend", "reason"), TABLE, ids=[row[0] for row in TABLE])
def test_each_model_takes_the_backend_in_the_table_for_its_reason(tmp_path, name, factory, task, backend, reason):
    write_tiny(MODELS[name], tmp_path)
    udf = getattr(sparkinfer, factory)(*filter(None, [task, tmp_path]), **ARGUMENTS.get(task or factory, {}))
    assert (udf.model_info["backend"], udf.model_info["backend_reason"]) == (backend, reason.strip() or None)


def test_a_backend_that_was_named_is_its_own_reason(encoder):
    udf = sparkinfer.classification_udf(encoder("bert", "sequence"), backend="transformers")
    assert udf.model_info["backend_reason"] == "backend='transformers' was asked for"
