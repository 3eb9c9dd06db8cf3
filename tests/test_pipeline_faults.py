"""What a plain pipeline in a UDF gets wrong, on the real models."""

import pytest

from sparkinfer import ModelError, OptionError
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.summarization import Summarization
from sparkinfer.tasks.translation import Translation
from tests.helpers import MINILM, NER, SST2, T5, run, runner


@pytest.fixture
def german(hub):
    return runner(Translation, hub(T5), source_lang="en", target_lang="de", on="packed")


def test_null_gives_null_and_blank_gives_blank(german):
    assert german.run([None, "", " \n\u200b"]).to_pylist() == [None, "", ""]


def test_nothing_is_invented_for_an_invisible_character(german):
    plain, *others = german.run(["Thank you.", "Thank you. \u200b", "\ufeff\nThank you."]).to_pylist()
    assert others == [plain, f"\ufeff\n{plain}"]


def test_no_sentence_is_dropped(german):
    (text,) = german.run(["The shop opens at nine. Bring your card. Dogs stay outside."]).to_pylist()
    assert text.count(".") == 3
    assert "Hunde" in text


def test_a_pair_that_t5_lacks_is_refused_with_its_pairs(hub):
    with pytest.raises(OptionError, match=r"not translate into 'es'\. The model's pairs are en-de, en-fr, en-ro"):
        runner(Translation, hub(T5), source_lang="en", target_lang="es")


def test_unknown_characters_are_counted_and_logged_once(hub, caplog):
    summarize = runner(Summarization, hub(T5), {"max_new_tokens": 4, "min_length": 0})
    summarize.run(["Great food 😀 in 北京! " + "The shop opens at nine. " * 12])
    assert summarize.counters.unknown_tokens == 2
    summarize.run(["More 😀 " + "The shop opens at nine. " * 12])
    assert caplog.text.count("unknown to the model") == 1


def test_entities_are_whole_words_cut_from_the_text(hub):
    rows = run(Ner, hub(NER), ["Wojciechowski visited Ouagadougou.", "She works for AT&T in Dallas."])
    assert [[e["word"] for e in row] for row in rows] == [
        ["Wojciechowski", "Ouagadougou"],
        ["AT&T", "Dallas"],
    ]


def test_an_entity_after_token_512_is_found(hub):
    text = "it rained again. " * 140 + "Then Angela Merkel arrived."
    ((entity,),) = run(Ner, hub(NER), [text])
    assert (entity["word"], entity["start"]) == ("Angela Merkel", text.index("Angela"))


def test_900_words_get_a_label_for_the_whole_text(hub):
    text = "A lovely and moving film . " * 8 + "It is dull and awful . " * 142
    ours = runner(Classification, hub(SST2))
    assert ours.run([text])[0]["label"].as_py() == "NEGATIVE"
    assert (ours.counters.tokens, ours.counters.cuts) == (900 + 2 * 2, 0)


@pytest.mark.parametrize(("task", "name"), [(Classification, MINILM), (Classification, NER), (Ner, SST2)])
def test_a_checkpoint_without_the_head_is_refused(hub, task, name):
    with pytest.raises(ModelError, match=r"has no trained \w+ classification head"):
        runner(task, hub(name))
