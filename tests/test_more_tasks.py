"""Zero-shot classification, question answering, reranking and chunking."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder

from sparkinfer import ModelError, OptionError
from sparkinfer.tasks.chunking import Chunking
from sparkinfer.tasks.question_answering import QuestionAnswering
from sparkinfer.tasks.rerank import Rerank
from sparkinfer.tasks.zero_shot import ZeroShot
from tests.helpers import assert_same_labels, pipeline, run, runner
from tests.tiny import SENTENCES

NLI = ["contradiction", "neutral", "ENTAILMENT"]
LABELS = ["shop", "a slow film", "dogs"]
LONG = " ".join(SENTENCES)
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("keywords", [{}, {"multi_label": True, "hypothesis_template": "It is {}!"}])
def test_zero_shot_matches_the_pipeline(encoder, family, keywords):
    model, texts = encoder(family, "sequence", labels=NLI), [*SENTENCES[:5], LONG]
    ours = run(
        ZeroShot,
        model,
        texts,
        options={"long_text": "truncate"},
        labels=LABELS,
        top_k=3,
        on="packed",
        **keywords,
    )
    for row, theirs in zip(ours, pipeline("zero-shot-classification", model)(texts, LABELS, **keywords), strict=True):
        ranked = [{"label": a, "score": b} for a, b in zip(theirs["labels"], theirs["scores"], strict=True)]
        assert_same_labels([row, *row["scores"]], [ranked[0], *ranked])


def test_zero_shot_averages_its_windows(encoder):
    model, keywords = (
        encoder("bert", "sequence", labels=NLI),
        {"labels": ["a", "."], "hypothesis_template": "{}"},
    )
    halves = ["a , a , a , a ,", ". ! . ! . ! . !"]
    rows = run(ZeroShot, model, [" ".join(halves), *halves], options={"max_length": 12}, top_k=2, **keywords)
    whole, first, second = ({s["label"]: s["score"] for s in row["scores"]}["a"] for row in rows)
    assert whole == pytest.approx((first + second) / 2, abs=1e-5)
    assert first != pytest.approx(second, abs=1e-4)


def test_zero_shot_refuses_what_it_cannot_do(encoder):
    with pytest.raises(ModelError, match="none is 'entailment'"):
        runner(ZeroShot, encoder("bert", "sequence"), labels=LABELS)
    with pytest.raises(OptionError, match="list of distinct names"):
        runner(ZeroShot, encoder("bert", "sequence", labels=NLI), labels="sport")


@pytest.mark.parametrize("config", [{}, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}])
def test_rerank_matches_the_cross_encoder(encoder, config):
    model = encoder("bert", "sequence", labels=["relevance"], **config)
    queries, documents = SENTENCES[:4], [*SENTENCES[4:7], LONG]
    expected = CrossEncoder(str(model), device="cpu").predict(list(zip(queries, documents, strict=True)))
    np.testing.assert_allclose(run(Rerank, model, queries, documents, on="packed"), expected, atol=1e-4)


@torch.inference_mode()
def answer(tokenizer, network, question, context):
    """The pipeline's rule, spelt out. transformers 5 has no such pipeline."""
    windows = tokenizer(
        question, context, truncation="only_second", max_length=40, stride=20, return_overflowing_tokens=True
    )
    found = {}
    for window in windows.encodings:
        output = network(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        own = [i for i, text in enumerate(window.sequence_ids) if text == 1]
        starts, ends = (dict(zip(own, x[0, [0, *own]].softmax(0)[1:], strict=True)) for x in output[:2])
        spans = sorted(((starts[a] * ends[b], a, b) for a in own for b in own if 0 <= b - a < 15), reverse=True)
        for score, a, b in spans[:12]:
            start, end = (window.word_to_chars(window.word_ids[i], 1)[side] for side, i in enumerate((a, b)))
            found.setdefault(context[start:end].lower(), [0, start, end])[0] += float(score)
    return max(found.values())


@pytest.mark.parametrize(("family", "backend"), [("bert", "packed"), ("ernie", "transformers"), ("bert", "onnx")])
def test_answers_come_from_the_best_span_of_any_window(encoder, family, backend):
    model = encoder(family, "span")
    contexts = [*SENTENCES[:3], "a , . ! ( ) - ; 3 ? & ' " * 4 + "北 京 和 上 海 " * 3]
    reference = [transformers.AutoTokenizer, transformers.AutoModelForQuestionAnswering]
    reference = [auto.from_pretrained(model) for auto in reference]
    options = {"max_length": 40, "backend": "onnx" if backend == "onnx" else "auto"}
    for context, row in zip(
        contexts,
        run(QuestionAnswering, model, ["a ?"] * 4, contexts, options=options, on=backend),
        strict=True,
    ):
        score, start, end = answer(*reference, "a ?", context)
        assert row == {
            "answer": context[start:end],
            "score": pytest.approx(score, abs=1e-4),
            "start": start,
            "end": end,
        }


def test_a_real_model_answers_from_beyond_the_first_window(hub):
    context = "It rained all week. " * 100 + "The bridge was designed by Ada Wojciechowska in 1931."
    row, null = run(QuestionAnswering, hub(SQUAD), ["Who designed the bridge?"] * 2, [context, None], on="packed")
    assert (row["answer"], row["start"]) == ("Ada Wojciechowska", context.index("Ada"))
    assert null == dict.fromkeys(row)


def test_chunks_end_at_sentences_and_overlap_by_them(encoder):
    model, text = encoder("bert", "embedding"), "A , a . A ; a ! A - a ?\n\nA & a ."
    assert [c["text"] for c in run(Chunking, model, [text], max_tokens=11)[0]] == [
        "A , a . A ; a !",
        "A - a ?\n\nA & a .",
    ]
    overlapping = run(Chunking, model, [text], max_tokens=11, overlap=4)[0]
    assert [c["text"] for c in overlapping] == ["A , a . A ; a !", "A ; a ! A - a ?", "A - a ?\n\nA & a ."]


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("overlap", [0, 6])
def test_chunks_fit_and_cover_the_text(encoder, family, overlap):
    model = encoder(family, "embedding")
    tokenizer, ours = (
        transformers.AutoTokenizer.from_pretrained(model),
        runner(Chunking, model, max_tokens=24, overlap=overlap),
    )

    @given(st.lists(st.sampled_from([*SENTENCES, " ", "\n\n\n", "x" * 70, "😀"]), min_size=1, max_size=12).map("".join))
    def check(text):
        chunks = ours.run([text]).to_pylist()[0]
        assert all(
            c["text"] == text[c["start"] : c["end"]] and len(tokenizer(c["text"]).input_ids) <= 24 for c in chunks
        )
        covered = {i for c in chunks for i in range(c["start"], c["end"])}
        assert all(i in covered or character.isspace() for i, character in enumerate(text))
        for a, b in pairwise(chunks):
            assert a["start"] < b["start"]
            assert len(tokenizer.encode(text[b["start"] : a["end"]], add_special_tokens=False)) <= overlap

    check()
