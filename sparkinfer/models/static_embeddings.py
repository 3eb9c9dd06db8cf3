"""Prepares a table of token vectors: a model2vec model, or sentence-transformers' StaticEmbedding."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median

import tokenizers
import torch
from safetensors.torch import save_file

from sparkinfer.errors import ModelError
from sparkinfer.models import sentence_modules
from sparkinfer.models.json_files import read_json
from sparkinfer.models.outputs import Output
from sparkinfer.models.spec import WEIGHTS_FILE, ModelSpec, TokenizerSpec
from sparkinfer.models.tokenizer import TOKENIZER_FILE

_MODEL2VEC_TABLE, _SENTENCE_TABLE = "embeddings", "embedding.weight"
_MODEL2VEC_WINDOW = 512
_NO_WINDOW = 2**31 - 1


def is_static(root: Path) -> bool:
    if modules := sentence_modules.modules(root):
        return modules[0][0] == "StaticEmbedding"
    return bool(read_json(root / "config.json").get("model_type") == "model2vec")


def write(name: str, root: Path, output: Output | None, target: Path) -> ModelSpec:
    """The prepared folder is again a folder of the same library, with one float32 table."""
    if output not in (None, Output.VECTOR):
        raise ModelError(f"{name} is a static embedding model, which gives only vectors. Use embedding_udf.")
    later = [kind for kind, _ in sentence_modules.modules(root)[1:]]
    if set(later) - {"Normalize"}:
        raise ModelError(f"{name} has {', '.join(later)} after its static embeddings. Only Normalize is supported.")
    folder = sentence_modules.transformer_folder(root)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        table_name, table = _table(sentence_modules.read_weights(folder))
    except Exception as error:  # Both libraries raise the bare class.
        raise ModelError(f"Cannot read the tokenizer.json and the {WEIGHTS_FILE} of {name}: {error}") from error
    save_file({table_name: table}, target / WEIGHTS_FILE)
    for file in ("tokenizer.json", TOKENIZER_FILE):
        tokenizer.save(str(target / file), pretty=False)
    sentence_modules.copy(root, target)

    truncation = tokenizer.truncation or {}
    window, normalizes = truncation.get("max_length"), bool(later)
    if is_model2vec := table_name == _MODEL2VEC_TABLE:
        declared = read_json(folder / "config.json")
        window, normalizes = declared.get("max_length", _MODEL2VEC_WINDOW), declared.get("normalize", normalizes)
        kept = {"model_type": "model2vec", "max_length": window, "normalize": normalizes}
        (target / "config.json").write_text(json.dumps(kept), encoding="utf-8")
    pooling = replace(
        sentence_modules.text_settings(root),
        modes=["mean"],
        steps=["normalize"] if normalizes else [],
        dimensions=read_json(root / "config_sentence_transformers.json").get("truncate_dim"),
        characters_a_token=int(median(map(len, tokenizer.get_vocab()))) if is_model2vec else None,
    )
    return ModelSpec(
        output and Output.STATIC_VECTOR,
        {
            "model_type": "static",
            "vocab_size": len(table),
            "hidden_size": table.shape[1],
            "skips_unknown": is_model2vec,
        },
        window=window or _NO_WINDOW,
        max_positions=None,
        tokenizer=TokenizerSpec(
            "tokenizers", unknown_id=_unknown_id(tokenizer), truncates_left=truncation.get("direction") == "left"
        ),
        pooling=pooling,
    )


def _table(weights: dict[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
    """A row for each token. model2vec may have tokens share a row, and give each a weight."""
    name = _SENTENCE_TABLE if _SENTENCE_TABLE in weights else _MODEL2VEC_TABLE
    if name not in weights:
        raise ValueError("there is no dense table of vectors")
    table = weights[name].float()
    if "mapping" in weights:
        table = table[weights["mapping"].long()]
    if "weights" in weights:
        table = table * weights["weights"].float()[:, None]
    return name, table.contiguous()


def _unknown_id(tokenizer: tokenizers.Tokenizer) -> int | None:
    model = json.loads(tokenizer.to_str())["model"]
    unknown: int | None = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    return unknown
