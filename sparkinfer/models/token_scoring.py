"""Rerankers that are language models, such as Qwen3-Reranker, as classifiers with one label.

Their score is the logit of "yes" less that of "no", after the pair. That is one linear layer on the last token.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from sparkinfer.errors import ModelError
from sparkinfer.models import sentence_modules
from sparkinfer.models.chat import pair_chat
from sparkinfer.models.json_files import read_json, update_json
from sparkinfer.models.spec import SCORED_TOKENS


def scored_tokens(root: Path, config: Any, tokenizer: Any) -> list[int] | None:
    """The token for "relevant", then any for "irrelevant". None if the model is no such reranker."""
    modules = sentence_modules.modules(root)
    if [kind for kind, _ in modules] == ["Transformer", "LogitScore"]:
        declared = read_json(modules[1][1] / "config.json")
        return [i for i in (declared["true_token_id"], declared.get("false_token_id")) if i is not None]
    is_causal = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if modules or not is_causal or pair_chat(tokenizer, root) is None:
        return None
    ids = tokenizer.convert_tokens_to_ids(["yes", "no"])
    return None if {None, tokenizer.unk_token_id} & set(ids) else list(ids)


@torch.no_grad()
def as_classifier(name: str, root: Path, language_model: Any, tokenizer: Any, tokens: list[int]) -> Any:
    signs = torch.tensor([[1.0, -1.0][: len(tokens)]])
    probe = torch.tensor([tokenizer("A short text.")["input_ids"]])
    expected = signs @ language_model(probe).logits[0, -1, tokens]

    config = language_model.config
    config.update({"id2label": {0: "relevance"}, "label2id": {"relevance": 0}, "problem_type": None})
    config.update({"pad_token_id": None, SCORED_TOKENS: tokens})
    with torch.device("meta"):
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    setattr(classifier, classifier.base_model_prefix, language_model.base_model)
    classifier.score.weight = torch.nn.Parameter(signs @ language_model.get_output_embeddings().weight[tokens])
    if not torch.allclose(classifier.eval()(probe).logits[0], expected, rtol=1e-3, atol=1e-3):
        raise ModelError(
            f"{name} scales, caps or shifts its logits, so its score is not one linear layer, which sparkinfer "
            "needs of a reranker. Run it with sentence-transformers."
        )
    classifier.config.pad_token_id = _pad_id(tokenizer, root)
    return classifier


def was_converted(config: Any) -> bool:
    return hasattr(config, SCORED_TOKENS)


def declare_classifier(target: Path) -> None:
    """Rewrites the declarations that were copied to `target`, so that they describe the classifier."""
    if modules := read_json(target / "modules.json"):
        (target / "modules.json").write_text(json.dumps(modules[:1]), encoding="utf-8")
        changes = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
        update_json(target / "sentence_bert_config.json", changes)


def _pad_id(tokenizer: Any, root: Path) -> int | None:
    """A classifier reads the last token that is not padding, so a pair must never end in the padding token."""
    chat = pair_chat(tokenizer, root)
    closing = tokenizer.encode(chat.after, add_special_tokens=False) if chat else []
    candidates = [i for i in (tokenizer.pad_token_id, *tokenizer.all_special_ids) if i is not None]
    return next((i for i in candidates if closing and i != closing[-1]), None)
