"""Rerankers that are decoders: with a head for one label, or as language models that answer yes or no."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

from sparkinfer import ModelError, classification_udf, rerank_udf
from sparkinfer.runner import saving
from sparkinfer.spark.model_udf import as_udf
from tests import tiny
from tests.test_saving import results

pytestmark = pytest.mark.versions

FAMILY = "qwen3" if hasattr(transformers, "Qwen3Config") else "llama"
QUERIES = ["Who wrote the letter?", "Good.", "The shop?"]
DOCUMENTS = [tiny.SENTENCES[0], tiny.SENTENCES[11], "Good."]
LONG = " ".join(tiny.SENTENCES)
TEMPLATE = (
    "<s>{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first | default('Judge.') }}\n"
    "Q: {{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}\n"
    "D: {{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}</s>A:"
)


def decoder(folder, auto, template=TEMPLATE, family=FAMILY, **config):
    """In bfloat16, and with no padding token in its configuration."""
    tokenizer = tiny.roberta_style("bytes")
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = template
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **heads, **config)
    tiny.randomize(auto.from_config(config)).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return decoder(tmp_path_factory.mktemp("reranker"), transformers.AutoModelForCausalLM, tie_word_embeddings=True)


@torch.inference_mode()
def yes_or_no(folder, prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    rows = [tokenizer.encode(p, add_special_tokens=False) if isinstance(p, str) else p for p in prompts]
    logits = torch.stack([network(torch.tensor([row])).logits[0, -1] for row in rows])
    return (logits[:, yes] - logits[:, no]).sigmoid().tolist()


@pytest.mark.parametrize("family", sorted({FAMILY, "llama"}))
def test_a_decoder_with_a_head_scores_as_transformers_does(tmp_path, family):
    auto = transformers.AutoModelForSequenceClassification
    folder = decoder(tmp_path, auto, template=None, family=family, num_labels=1)
    tokenizer, network = transformers.AutoTokenizer.from_pretrained(folder), auto.from_pretrained(folder).float()
    pairs = [tokenizer(*pair, return_tensors="pt") for pair in zip(QUERIES, DOCUMENTS, strict=True)]
    expected = [network(**pair).logits.sigmoid().item() for pair in pairs]
    np.testing.assert_allclose(results(rerank_udf(folder), QUERIES, DOCUMENTS), expected, atol=1e-4)


def test_a_language_model_scores_yes_against_no_also_once_it_is_saved(language_model, tmp_path):
    prompts = [f"<s>Judge.\nQ: {query}\nD: {text}</s>A:" for query, text in zip(QUERIES, DOCUMENTS, strict=True)]
    udf = rerank_udf(language_model)
    saving.save(udf.job, tmp_path, always_weights=True)
    (tmp_path / "model/sparkinfer-purpose.json").unlink()  # As if another release had saved it.
    for again in (udf, as_udf(saving.load(tmp_path)), rerank_udf(language_model, backend="transformers")):
        np.testing.assert_allclose(results(again, QUERIES, DOCUMENTS), yes_or_no(language_model, prompts), atol=1e-4)
    assert udf.job.task().spec.ignores_padding


def test_each_window_of_a_long_document_has_the_query_and_the_templates_end(language_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)
    task = rerank_udf(language_model, long_text="window").job.task()
    windows = tokenizer.batch_decode(task.encode([["Good."], [LONG]]).sequences.tolist())
    assert len(windows) > 2
    assert all(window.startswith("<s>Judge.\nQ: Good.\nD:") and window.endswith("</s>A:") for window in windows)
    [spelt] = task.encode([["a </s>"], ["</s> b"]]).sequences.tolist()
    assert spelt.count(tokenizer.eos_token_id) == 1


def test_what_is_no_such_reranker_is_refused(language_model, tmp_path):
    auto = transformers.AutoModelForCausalLM
    with pytest.raises(ModelError, match="If it is a reranker, use rerank_udf"):
        classification_udf(language_model)
    with pytest.raises(ModelError, match="no trained sequence classification head"):
        rerank_udf(decoder(tmp_path / "plain", auto, template=None))
    with pytest.raises(ModelError, match="scales, caps or shifts its logits"):
        rerank_udf(decoder(tmp_path / "capped", auto, family="gemma2", final_logit_softcapping=0.5))


if int(sentence_transformers.__version__.partition(".")[0]) >= 6:

    @pytest.mark.parametrize("kind", ["language model", "true token alone", "head"])
    def test_a_cross_encoder_with_a_chat_template_gives_its_scores(language_model, tmp_path, kind):
        folder = language_model
        if kind == "head":
            folder = decoder(tmp_path / "head", transformers.AutoModelForSequenceClassification, num_labels=1)
        users = sentence_transformers.CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
        columns = [*QUERIES, "Good.", LONG], [*DOCUMENTS, LONG, "Good."]
        pairs = list(zip(*columns, strict=True))
        np.testing.assert_allclose(results(rerank_udf(folder), *columns), users.predict(pairs, batch_size=1), atol=1e-4)
        users.prompts, users.default_prompt_name = {"query": "Who opens?"}, "query"
        if kind == "true token alone":
            users[1].false_token_id = None
        udf = rerank_udf(users)
        saving.save(udf.job, tmp_path / "saved", always_weights=True)
        (tmp_path / "saved/model/sparkinfer-purpose.json").unlink()
        for again in (udf, as_udf(saving.load(tmp_path / "saved"))):
            np.testing.assert_allclose(results(again, *columns), users.predict(pairs, batch_size=1), atol=1e-4)
