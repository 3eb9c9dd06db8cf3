import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer import ModelError, OptionError, ner_udf
from sparkinfer.runner.job import plan_saved
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.ner import Ner, overlapping_windows
from sparkinfer.tasks.question_answering import QuestionAnswering
from sparkinfer.tasks.words import find_words
from tests.helpers import NER, assert_same_entities, pipeline, run, runner, spans
from tests.test_saving import results
from tests.tiny import SENTENCES

SHORT = [text[:36] for text in SENTENCES]
ODD = st.lists(
    st.sampled_from([*"aZ é北京,&😀\n\t\x00\u200b\u0301\u202eשا", "Köln", "[SEP]", "</s>", "  ", "👩‍👩‍👧"]),
    max_size=120,
).map("".join)


@pytest.mark.parametrize("aggregation", ["first", "average", "max", "simple", "none"])
@pytest.mark.parametrize(("family", "backend"), [("bert", "packed"), ("ernie", "transformers")])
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


@pytest.fixture(scope="module")
def real(hub):
    ours = runner(Ner, hub(NER))
    return lambda *texts: ours.run(texts).to_pylist()


def named(entities):
    return [(entity["word"], entity["entity_group"]) for entity in entities]


@pytest.mark.parametrize("separator", [" ", "\n", "\n\n"])
def test_a_long_document_has_the_entities_of_its_sentences(real, separator):
    sentences = [*SENTENCES[:8], "Washington beat Jordan in the final.", "Paris Hilton left Apple."]
    alone = [entity for row in real(*sentences) for entity in row] * 3
    (joined,) = real(separator.join(sentences * 3))
    assert named(joined) == named(alone)
    np.testing.assert_allclose([e["score"] for e in joined], [e["score"] for e in alone], atol=1e-4)


def test_a_name_is_found_though_an_emoji_makes_its_word_unknown(real):
    found = real("Thanks Anna Smith😀", "Good.", "👩‍👩‍👧John Miller here 😀")
    assert list(map(spans, found)) == [[("PER", 7, 17)], [], [("PER", 5, 16)]]


def test_decomposed_accents_give_the_same_entities_at_their_own_offsets(real):
    text = "Zoë Müller lives in Zürich."
    composed, decomposed = real(text, unicodedata.normalize("NFD", text))
    assert named(composed) == [("Zoë Müller", "PER"), ("Zürich", "LOC")]
    assert spans(decomposed) == [("PER", 0, 12), ("LOC", 22, 29)]


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_entities_and_answers_do_not_depend_on_how_accents_are_encoded(encoder, family):
    tagger, reader = runner(Ner, encoder(family, "token")), runner(QuestionAnswering, encoder(family, "span"))

    def found(text):
        answer = reader.run([text.split()[0] + "?"], [text]).to_pylist()[0]
        items = [(e["word"], e) for e in tagger.run([text]).to_pylist()[0]] + [(answer["answer"], answer)]
        assert all(word == text[item["start"] : item["end"]] for word, item in items)
        return [(unicodedata.normalize("NFC", word), item["score"]) for word, item in items]

    @given(st.lists(st.sampled_from(["Köln", "café", "à", "Việt", "한국", "が", "😀", "shop"]), min_size=1, max_size=9))
    def check(words):
        assert found(unicodedata.normalize("NFD", " ".join(words))) == found(" ".join(words))

    check()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Thanks Anna\n\nPeter will call.", ["Anna", "Peter"]),
        ("Thanks Anna\r\n\r\nPeter will call.", ["Anna", "Peter"]),
        ("Anna\nPeter\nMaria\nJohn", ["Anna", "Peter", "Maria", "John"]),
        ("Guests:\nAnna Smith\nPeter Jones\nMaria Lopez", ["Anna Smith", "Peter Jones", "Maria Lopez"]),
        ("Best regards,\nAnna Smith\nPeter Jones", ["Anna Smith", "Peter Jones"]),
        ("London\nParis\u2028Berlin", ["London", "Paris", "Berlin"]),
        ("The letter was signed on Monday by Angela\nMerkel, who then left.", ["Angela\nMerkel"]),
        ("I met Angela\nMerkel yesterday.", ["Angela\nMerkel"]),
        ("We flew to New\r\nYork last week.", ["New\r\nYork"]),
        ("> The letter was signed on Monday by Angela\n> Merkel, who then left.", ["Angela\n> Merkel"]),
    ],
)
def test_an_entity_ends_with_its_line_unless_the_line_is_wrapped(real, text, expected):
    assert [entity["word"] for entity in real(text)[0]] == expected


@pytest.mark.parametrize("aggregation", ["first", "simple"])
@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER E-PER B-PER I-PER E-PER", [("PER", 2), ("PER", 3)]),
        ("S-LOC S-LOC I-LOC E-LOC I-LOC", [("LOC", 1), ("LOC", 1), ("LOC", 2), ("LOC", 1)]),
        ("B-PER L-PER U-PER U-PER O", [("PER", 2), ("PER", 1), ("PER", 1)]),
        ("B-DATE-TIME I-DATE-TIME B-TIME", [("DATE-TIME", 2), ("TIME", 1)]),
        ("DATE-TIME DATE-TIME O E-MAIL", [("DATE-TIME", 2), ("E-MAIL", 1)]),
        ("B_PER I_PER B_PER", [("PER", 2), ("PER", 1)]),
        ("PER-B PER-I PER-B", [("PER", 2), ("PER", 1)]),
    ],
)
def test_each_tagging_scheme_is_read(encoder, aggregation, tags, expected):
    tags = tags.split()
    labels = sorted({"O", *tags})
    task = runner(Ner, encoder("bert", "token", labels), aggregation=aggregation).task
    encoded = task.encode([[" ".join("a" * len(tags))]])
    logits = np.eye(len(labels), dtype=np.float32)[[labels.index(tag) for tag in ["O", *tags, "O"]]]
    found = task.decode(encoded, logits).to_pylist()[0]
    assert [(e["entity_group"], len(e["word"].split())) for e in found] == expected


def test_a_head_without_names_is_refused_unless_it_was_saved_or_is_explained(encoder):
    model = encoder("bert", "token", ["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(ModelError, match=r"id2label.*ignore_labels"):
        ner_udf(model)
    assert plan_saved(Ner, model, {}).backend == "packed"
    theirs = pipeline("ner", model, aggregation_strategy="first", ignore_labels=["LABEL_0"])
    assert_same_entities(results(ner_udf(model, ignore_labels=["LABEL_0"]), SHORT), theirs(SHORT))


@pytest.mark.parametrize(
    ("aggregation", "ignored"), [("first", []), ("simple", ["O", "LOC"]), ("none", ["O", "B-PER"])]
)
def test_ignore_labels_is_the_pipelines_argument_and_comes_with_a_pipeline(encoder, aggregation, ignored):
    model = encoder("bert", "token")
    theirs = pipeline("ner", model, aggregation_strategy=aggregation, ignore_labels=ignored)
    for udf in (ner_udf(model, aggregation, ignore_labels=ignored), ner_udf(theirs)):
        assert_same_entities(results(udf, SHORT), theirs(SHORT))


@pytest.mark.parametrize(("ignored", "message"), [(["loc"], "Did you mean 'LOC'"), ("PER", "must be a list")])
def test_ignore_labels_that_would_ignore_nothing_are_refused(encoder, ignored, message):
    with pytest.raises(OptionError, match=message):
        ner_udf(encoder("bert", "token"), ignore_labels=ignored)
