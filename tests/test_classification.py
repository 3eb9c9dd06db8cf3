import numpy as np
import pytest
import torch
import transformers

from sparkinfer import OptionError, RowError
from sparkinfer.backends.packed.layers import arithmetic
from sparkinfer.backends.packed.layers.linear import Linear, OneDnnLinear, PrepackedLinear
from sparkinfer.tasks.classification import Classification
from tests.helpers import SST2, assert_same_labels, pipeline, run, runner, unload_all
from tests.tiny import SENTENCES, WINDOW

SHORT = [text[:28] for text in SENTENCES]
LONG = " ".join(SENTENCES * 2)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "camembert"])
def test_packed_families_match_the_pipeline_on_texts_and_pairs(encoder, family):
    model = encoder(family, "sequence")
    texts = [*SENTENCES, "a <pad> b [SEP] c </s> d"]
    reference = pipeline("text-classification", model, truncation=True)
    options = {"long_text": "truncate"}
    assert_same_labels(run(Classification, model, texts, options=options, on="packed"), reference(texts))
    firsts, seconds = (
        [*SHORT, LONG, "Good.", LONG, LONG[:300]],
        [*SHORT[::-1], "Good.", LONG, LONG[:300], LONG],
    )
    pairs = [{"text": a, "text_pair": b} for a, b in zip(firsts, seconds, strict=True)]
    assert_same_labels(run(Classification, model, firsts, seconds, options=options), reference(pairs))


@pytest.mark.parametrize(
    ("family", "config", "backend"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}, "packed"),
        ("bert", {"hidden_act": "relu"}, "packed"),
        ("bert", {"hidden_act": "silu"}, "packed"),
        ("bert", {"is_decoder": True}, "transformers"),
        ("ernie", {}, "transformers"),
        ("convbert", {"embedding_size": 32}, "transformers"),  # Its convolutions read the padding.
        ("gpt2", {"pad_token_id": None}, "transformers"),  # It refuses a batch.
        ("bert", {"problem_type": "multi_label_classification"}, "packed"),
        ("bert", {"problem_type": "regression", "labels": ["value"]}, "packed"),
        ("bert", {"labels": ["relevant"]}, "packed"),
    ],
)
def test_auto_honours_the_whole_configuration(encoder, family, config, backend):
    model = encoder(family, "sequence", **config)
    assert_same_labels(run(Classification, model, SHORT, on=backend), pipeline("text-classification", model)(SHORT))


@pytest.mark.parametrize("linear", [Linear, OneDnnLinear, PrepackedLinear])
def test_either_kind_of_product_gives_the_answers(encoder, monkeypatch, linear):
    if linear is not Linear and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    unload_all()
    monkeypatch.setattr(arithmetic, "fastest_linear", lambda *_: linear)
    model = encoder("bert", "sequence")
    assert_same_labels(run(Classification, model, SHORT), pipeline("text-classification", model)(SHORT))


def test_a_real_model_matches_the_pipeline(hub):
    ours = run(Classification, hub(SST2), SENTENCES, on="packed")
    assert_same_labels(ours, pipeline("text-classification", hub(SST2))(SENTENCES))


@pytest.mark.parametrize("top_k", [1, 2, 10])
def test_top_k_lists_the_best_labels_first(encoder, top_k):
    model = encoder("bert", "sequence")
    reference = pipeline("text-classification", model)(SHORT, top_k=top_k)
    for ours, theirs in zip(run(Classification, model, SHORT, top_k=top_k), reference, strict=True):
        assert_same_labels([ours, *ours["scores"]], [theirs[0], *theirs])


@pytest.mark.parametrize("beside", [None, "before", "after"])
def test_a_long_text_gets_the_mean_of_its_windows_weighted_by_tokens(encoder, beside):
    model = encoder("bert", "sequence")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    long, short = (tokenizer.encode(text, add_special_tokens=False) for text in (LONG, "Good."))
    room = WINDOW - 2 - (len(short) + 1 if beside else 0)
    total = 0
    for start in range(0, len(long), room):
        window = long[start : start + room]
        first, second = {None: (window, None), "before": (short, window), "after": (window, short)}[beside]
        ids = [2, *first, 3, *([*second, 3] if second else [])]
        types = [int(i >= len(first) + 2) for i in range(len(ids))]
        logits = reference(torch.tensor([ids]), token_type_ids=torch.tensor([types])).logits
        total += logits.softmax(-1)[0].detach().numpy() * len(window) / len(long)
    columns = {None: [[LONG]], "before": [["Good."], [LONG]], "after": [[LONG], ["Good."]]}[beside]
    ours = runner(Classification, model, top_k=3)
    (row,) = ours.run(*columns).to_pylist()
    np.testing.assert_allclose([s["score"] for s in row["scores"]], sorted(total, reverse=True), atol=1e-5)
    assert ours.counters.cuts == 0


def test_a_pair_of_two_long_texts_is_counted_as_cut(encoder):
    ours = runner(Classification, encoder("bert", "sequence"))
    assert ours.run([LONG], [LONG + " More."])[0]["label"].is_valid
    assert ours.counters.cuts == 1


def test_long_text_can_be_an_error(encoder):
    with pytest.raises(RowError, match=r"has \d+ tokens, too many for a window of 64"):
        run(Classification, encoder("bert", "sequence"), ["Good.", LONG], options={"long_text": "error"})


def test_a_window_beyond_the_positions_is_refused(encoder):
    with pytest.raises(OptionError, match="64 positions"):
        runner(Classification, encoder("roberta", "sequence"), {"max_length": WINDOW + 1})
