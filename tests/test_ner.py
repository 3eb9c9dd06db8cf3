from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer.sequences import Sequences
from sparkinfer.tasks.ner import Ner, overlapping_windows
from sparkinfer.tasks.words import find_words
from tests.helpers import NER, assert_same_entities, pipeline, run, runner, spans
from tests.tiny import SENTENCES

SHORT = [text[:36] for text in SENTENCES]
ODD = st.lists(
    st.sampled_from([*"aZ é北京,&😀\n\t\x00\u200b\u0301\u202eשا", "Köln", "[SEP]", "</s>", "  ", "👩‍👩‍👧"]),
    max_size=120,
).map("".join)


@pytest.mark.parametrize("aggregation", ["first", "average", "max", "simple", "none"])
@pytest.mark.parametrize(("family", "backend"), [("bert", "packed"), ("electra", "transformers")])
def test_aggregations_match_the_pipeline_on_wordpiece(encoder, aggregation, family, backend):
    model = encoder(family, "token")
    reference = pipeline("ner", model, aggregation_strategy=aggregation)(SHORT)
    assert_same_entities(run(Ner, model, SHORT, aggregation=aggregation, on=backend), reference)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "xlm-roberta"])
def test_simple_matches_the_pipeline_but_for_the_spaces(encoder, family):
    model = encoder(family, "token")
    reference = pipeline("ner", model, aggregation_strategy="simple")(SHORT)
    for text, row in zip(SHORT, reference, strict=True):
        for entity in row:
            word = text[entity["start"] : entity["end"]]
            entity["start"] += len(word) - len(word.lstrip())
            entity["end"] = entity["start"] + len(word.strip())
        row[:] = [entity for entity in row if entity["start"] < entity["end"]]
    assert_same_entities(run(Ner, model, SHORT, aggregation="simple", on="packed"), reference)


def test_a_real_model_matches_the_pipeline(hub):
    reference = pipeline("ner", hub(NER), aggregation_strategy="first")(SENTENCES)
    assert_same_entities(run(Ner, hub(NER), SENTENCES, on="packed"), reference)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Wojciechowski, Köln\nZürich.", "Wojciechowski , Köln Zürich ."),
        ("  Müller-Köln  (GmbH)", "Müller - Köln ( GmbH )"),
        ("Президент посетил Москву,затем", "Президент посетил Москву , затем"),
        ("馬了 May巴。", "馬 了 May 巴 。"),
    ],
)
def test_words_end_at_the_same_places_on_every_tokenizer(encoder, family, text, expected):
    words = find_words(runner(Ner, encoder(family, "token")).task.model.tokenizer, ["Good.", text])
    own = np.flatnonzero(words.in_word)
    own = own[own >= words.tokens.lengths[0]]
    found = np.split(own, np.flatnonzero(words.begins_word[own])[1:])
    assert [text[words.starts[word[0]] : words.ends[word[-1]]] for word in found] == expected.split()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_offsets_always_cut_the_original_text(encoder, family):
    ours = runner(Ner, encoder(family, "token"), {"max_length": 16})

    @given(st.lists(ODD, min_size=1, max_size=3))
    def check(texts):
        for text, row in zip(texts, ours.run(texts).to_pylist(), strict=True):
            assert all(e["word"] == text[e["start"] : e["end"]] == e["word"].strip() != "" for e in row)
            assert all(a["end"] <= b["start"] for a, b in pairwise(row))
            assert spans(row) == spans(ours.run([text]).to_pylist()[0])

    check()


@given(st.lists(st.lists(st.booleans(), max_size=90), min_size=1, max_size=4), st.integers(1, 24))
def test_windows_label_every_token_exactly_once(rows, room):
    tokens = Sequences.of([[0] * len(row) for row in rows])
    windows, skipped, kept = overlapping_windows(tokens, np.array([b for row in rows for b in row], bool), room)
    labelled = [t for start, n in zip(windows.starts + skipped, kept, strict=True) for t in range(start, start + n)]
    assert labelled == list(range(len(tokens.ids)))
    assert (windows.lengths <= room).all()
    assert (skipped >= 0).all()
    assert (skipped + kept <= windows.lengths).all()


def test_entities_at_the_seams_of_windows_are_neither_lost_nor_doubled(hub):
    texts = ["so " * shift + "Angela Merkel flew to New York that week. " * 12 for shift in range(4)]
    for row in run(Ner, hub(NER), texts, options={"max_length": 48}):
        assert [e["word"] for e in row] == ["Angela Merkel", "New York"] * 12


def test_truncating_is_counted(encoder):
    ours = runner(Ner, encoder("bert", "token"), {"long_text": "truncate", "max_length": 16})
    long, _ = ours.run([" ".join(SENTENCES), "Good."]).to_pylist()
    assert max(entity["end"] for entity in long) < 70
    assert ours.counters.cuts == 1
