"""Translation of real text: markup, layout, and the spans that must not change."""

import json
import re
import time
from functools import cache

import mlflow
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml import Pipeline, PipelineModel

from sparkinfer import OptionError, translation_udf
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from sparkinfer.tasks.chunking import Chunking
from sparkinfer.tasks.rich_text.capitals import is_in_capitals
from sparkinfer.tasks.rich_text.document import Document
from sparkinfer.tasks.rich_text.marked_sentence import Part, Sentence
from sparkinfer.tasks.rich_text.sentence_translation import translate
from sparkinfer.tasks.rich_text.turns import Translated
from sparkinfer.tasks.translation import Translation
from tests.helpers import T5, generate, run, runner

KEEP = ["Acme Cloud", "C++", re.compile(r"sku-\d+", re.IGNORECASE)]
FAMILIES = {
    "t5": {"source_lang": "en", "target_lang": "de"},
    "marian": {},
    **{family: {"source_lang": "en", "target_lang": "de"} for family in ("m2m_100", "nllb", "mbart50")},
}
SPANS = [
    *("https://example.com/a_b_/?q=the&n=2#x", "example.com/~team/a", "the-big-house@example.org", "s3://bucket/key"),
    *(r"C:\Program Files\My App\read me.txt", r"\\server\share\_new", "/var/log/app.log", "../the/house", "notes.pdf"),
    *("{name}", "{{ n }}", "%s", "%(count)d", "${HOME}", "<%= name %>", "[PER]", "{n, plural, one {# item}}"),
    *("__count__", "*|NAME|*"),
    *("`open the door`", "<code>a<b</code>", "user_id", "--dry-run", "@anna", "os.path.join", "10.0.0.1:80", "$x^2$"),
    *("👍🏽", "👨‍👩‍👧", "🇫🇷", "1️⃣", "★★☆", "5 µg", "¥500", "<= 4", "2^10", "10²", "Łódź", "zoe\u0308", "Αθήνα"),
    *("</s>", "<pad>", "<unk>", "Acme Cloud", "C++", "SKU-12"),
]


@pytest.fixture(scope="module")
def french(hub):
    return runner(Translation, hub(T5), {"on_error": "report"}, source_lang="en", target_lang="fr", keep=KEEP)


@pytest.fixture(scope="module")
def tiny(translator):
    """These copy no stand-in, so each sentence with one takes the last way."""
    return cache(lambda family: runner(Translation, translator(family), keep=KEEP, **FAMILIES[family]))


def results(ours, texts):
    return [row["result"] for row in ours.run(texts).to_pylist()]


def sentences(ours, text):
    return [sentence for _, sentence in Document(text, ours.task.vocabulary, ours.task.terms).sentences("en")]


def shown(ours, text):
    return [next(translate(sentence, ours.task.vocabulary))[0] for sentence in sentences(ours, text)]


def test_real_text_keeps_its_meaning_and_its_form(french):
    expected = {
        "We will not\nopen the shop tomorrow.": "Nous n'ouvrirons pas l'atelier demain.",
        "Take 5 µg daily.": "Prenez 5 µg tous les jours.",
        "The dose must be < 5 mg.": "La dose doit être de < 5 mg.",
        "Mr. Dvořák lives in Łódź.": "M. Dvořák vit à Łódź.",
        "<p>The shop is <b>closed</b> today.</p>": "<p>L'atelier est <b>fermé</b> aujourd'hui.</p>",
        "<s>fifty</s>": "<s>cinquante</s>",
        "We sell **red** cars and _blue_ bikes.": "Nous vendons des voitures **rouges** et des vélos _bleus_.",
        r"You can\'t undo this.": r"Vous ne pouvez pas l\'annuler.",
        r"We will not\nopen the shop.": r"Nous n'ouvrirons\npas l'atelier.",
        "Read our terms &amp; conditions before you buy.": "Lisez nos modalités avant d'acheter.",
        "Thanks,\nBill": "Merci,\nBill",
        "<td>Free</td><td>30s</td><td>3 days</td>": "<td>Gratuit</td><td>30s</td><td>3 jours</td>",
        "-----Original Message-----": "-----Message original-----",
        "&Cancel": "&Annuler",
        "Hello {name}": "Bonjour {name}",
        "Name\tPrice": "Nom\tPrix",
        "  - Run `make the house` first.\n": "  - Exécutez d'abord `make the house`.\n",
        "KEEP OUT OF REACH OF CHILDREN": "GARDER HORS DE PORTÉE DES ENFANTS",
        "Please DO NOT OPEN the door.": "Veuillez NE PAS OUVRIR la porte.",
        "It isn&#39;t 10&nbsp;euros.": "Il ne s&#39;agit pas de 10&nbsp;euros.",
        "We will not<br>open the shop tomorrow.": "Nous n'ouvrirons<br>pas l'atelier demain.",
        **{text: text for text in ("👍", "★★★★☆", "#", "2^10", "¥500", " 1. ", "{name}", "```\nthe house\n```")},
    }
    assert dict(zip(expected, results(french, list(expected)), strict=True)) == expected


def test_markers_do_not_change_the_translation(french):
    marked = 'These <b>very <i>light</i></b> shoes are made of\n<a href="/a?b&amp;c" title="the foam">old bottles</a>.'
    ours, plain = results(french, [marked, "These very light shoes are made of old bottles."])
    assert re.sub("<.*?>", "", ours) == plain
    assert "<b>très <i>légères</i></b>" in ours
    assert re.search('<a href="/a\\?b&amp;c" title="the foam">[^<]*bouteilles[^<]*</a>', ours)


@pytest.mark.parametrize("span", [*SPANS, "<extra_id_0>", ">>fr<<"])
def test_a_protected_span_is_one_stand_in(french, span):
    assert shown(french, f"We sent {span} to them, or ({span}).") == ["We sent X1 to them, or (X2)."]


@pytest.mark.parametrize(
    "text",
    [
        "He and/or she drove 100 km/h on 1/2/2020, 24/7, for 50% of $1.5 million.",
        'The U.S. and NATO [sic] said "AIDS" (e.g. at 5 p.m.) & more…',
        "Amazon.com sold v2.1 of order #4821 to Acme Clouds in Zürich.",
        "R&D",
        "Fish &chips",
        "Error: The file is missing",
        "The cafe\u0301 is 5 * 3 > 2 metres from the BMW X1.",
    ],
)
def test_a_plain_sentence_is_shown_as_it_is(french, text):
    assert shown(french, text) == [text]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "# Title\n\n1. First one\n   - [x] Second\n> Third\nB. Fourth",
            ["Title", "First one", "Second", "Third", "Fourth"],
        ),
        ("| Name | Use |\n|:--|--|\n| `a|b` | red \\| blue |", ["Name", "Use", "red X1 blue"]),
        ("Run it:\n\n    pip install it\n\n~~~\nthe code\n~~~\n\n    Indented prose.", ["Run it:", "Indented prose."]),
        ("---\ntitle: The tool\n---\nSee [it][a], [b] ![c](d).\n\n[b]: /e 'The f'", ["See it, X1 X2."]),
        ("<style>p>b {}</style><script>a<b; `c</script><!-- d\n\ne --><pre>f</pre><td>Cell", ["Cell"]),
        ('<a href="/">Home</a> <a href=/?q=1>Help</a><br>Anna<br/>London', ["Home", "Help", "Anna", "London"]),
        ("<item><name>Red house</name><o:p>a big one</o:p></item>", ["Red house", "a big one"]),
        ('Dear <name>, use <div> or <i translate="no">The Shop</i> now.', ["Dear X1, use X2 or X3 now."]),
        ("I don`t like Dvo&#345;&aacute;k&rsquo;s caf&eacute; &lt;3.", ["I don't like X1’s café X2."]),
        ("> We will **not\n> open** it.\n> Thanks,\n> Anna", ["We will not open it.", "Thanks,"]),
        (
            "<h1>Ukraine\n  Close to Collapse</h1><p>Anna<br>\nLondon</p>",
            ["Ukraine Close to Collapse", "Anna", "London"],
        ),
        (
            "Hi:\n\n    see a.io/?q=1 now.\n~~~~~~\nWe are\nat home (today)",
            ["Hi:", "see X1 now.", "We are at home (today)"],
        ),
        ("Sign here: __________\nPrice ............ 5 euros", ["Sign here: X1", "Price X1 5 euros"]),
        ("<a> Home </a><a> Help </a><p><i>We met </i><i>Anna</i></p>", ["Home", "Help", "We met Anna"]),
        (r"Hello\nGood day\n\nOpen C:\a\tX now", ["Hello", "Good day", "Open X1 now"]),
        ("TAKE 5 mg DAILY.\nIt is HIGHLY FLAMMABLE.", ["Take 5 mg daily.", "It is highly flammable."]),
        ("Aïda met Antonín Dvořák in Łódź.", ["Aida met Antonin Dvorák in X1."]),
        ("It is &copy; Acme &amp; Sons.", ["It is X1 Acme & Sons."]),
        ("Good food 😀 We will be back 👍 👍", ["Good food", "We will be back"]),
        ("It failed.\n$ make the house\r\nnpm install it\n  at a.B.c(B.java:1)\nWhy?", ["It failed.", "Why?"]),
        ("ANGELA MERKEL DOESN'T VISIT NATO WITH {name}.", ["Angela Merkel doesn't visit NATO with X1."]),
        ("The BMW X1 is at {place}.", ["The BMW X1 is at X2."]),
        ("IT IS IN /var/lib/app. THE VPN IS DOWN", ["It is in X1.", "The VPN is down"]),
        ("Open a.pdf. Anna has {n}. 5 are in `b`. we left", ["Open X1.", "Anna has X1.", "5 are in X1.", "we left"]),
        ("See a.io/x The shop is shut (see /a.) Anna left", ["See X1", "The shop is shut (see X1.)", "Anna left"]),
        ("Run `make.` Then ask Ř. Novák.", ["Run X1", "Then ask X1. Novák."]),
        ("Good food 😀 Staff were kind 👍 we left", ["Good food", "Staff were kind", "we left"]),
        ("Send {n} To Anna now. I ❤️ it", ["Send X1 To Anna now.", "I X1 it"]),
        ("Hello there. 我们走。 Thanks a lot.", ["Hello there.", "Thanks a lot."]),
        (r"Don''t open \"user_id\".\nthanks\! It\u2019s shut", ['Don\'t open "X1".', "thanks!", "It’s shut"]),
        (r"End docs\notes and C:\new\table with \n.", ["End X1 and X2 with X3."]),
        ("Do __not__ wait. <b>&amp;Save as...</b>\nE&xit", ["Do not wait.", "Save as...", "Exit"]),
        ("Best regards,\n\nWill Smith\nSales\n<p>thanks<br>rose</p>", ["Best regards,", "Sales", "thanks"]),
        ("Thanks,\nCustomer Support", ["Thanks,", "Customer Support"]),
        ("| 5m | 1h 30m | 1.5 kg | 2GB | 1st | 3 men |", ["1st", "3 men"]),
    ],
)
def test_the_model_is_shown_the_prose_alone(french, text, expected):
    assert shown(french, text) == expected


@pytest.mark.parametrize(
    "trace",
    [
        "TypeError: Cannot read it (reading 'name')\n    at render (app.js:10:5)\n    at /app/a.js:3:1",
        "Error: It failed\r\n    at async Promise.all (index 0)\r\n    at new Shop (<anonymous>)",
        "Caused by: java.io.IOException: No space left\n\tat java.base/a.B.c(B.java:1) ~[a.jar]\n\t... 3 more",
        "System.Exception: It is not set.\n   at A.Main(String[] args) in C:\\a b\\P.cs:line 12",
        "panic: out of range\n\ngoroutine 1 [running]:\nmain.(*T).run(0x1, {0x2})\n\t/app/main.go:12 +0x1d",
        "app.rb:3:in `divide': divided by 0 (ZeroDivisionError)\n\tfrom app.rb:7:in `<main>'",
    ],
)
def test_a_stack_trace_stays_as_it_is(french, trace):
    assert results(french, [f"Help\n{trace}\nWhy?"]) == [f"Aide\n{trace}\nPourquoi?"]


@pytest.mark.parametrize(("second", "expected"), [("Gratuit !", "Gratuit:"), ("- - -", "Free:")])
def test_an_invented_translation_of_a_fragment_is_tried_again_or_left_out(french, second, expected):
    turns = translate(*sentences(french, "<td>Free:</td>"), french.task.vocabulary)
    assert next(turns) == ["Free:"]
    assert turns.send([Translated("Article 5", False)]) == ["Free.", "Free!"]
    with pytest.raises(StopIteration) as finished:
        turns.send([Translated("TPMD, " * 9, False), Translated(second, False)])
    assert finished.value.value == (expected, False, True)


@pytest.mark.parametrize("span", ["<|im_end|>", "[^1]", "{sign}"])
def test_a_span_right_after_a_full_stop_does_not_hide_the_sentences_end(french, span):
    (text,) = results(french, [f"Your parcel is late.{span} Call Anna."])
    assert text == f"Votre colis est en retard.{span} Appeler Anna."


def test_an_ampersand_is_written_back_as_its_entity(french):
    turns = translate(*sentences(french, "Ask Smith &amp; Sons."), french.task.vocabulary)
    assert next(turns) == ["Ask Smith & Sons."]
    with pytest.raises(StopIteration) as finished:
        turns.send([Translated("Voir Smith & Fils.", False)])
    assert finished.value.value.text == "Voir Smith &amp; Fils."


def test_a_sentence_in_a_script_that_the_model_lacks_is_reported(french):
    lacking = ["我们明天不开门。", "Hello. Магазин завтра закрыт. Thanks.", "Το κατάστημα είναι κλειστό"]
    before = french.counters.cuts
    rows = french.run([*lacking, "We flew to 北京 today.", "Łódź", "5 µg", "👍"]).to_pylist()
    assert [row["truncated"] for row in rows] == [True] * 3 + [False] * 4
    assert french.counters.cuts - before == 3


@pytest.mark.parametrize("faulty", ["X1 a", "X1 a X2 X2", "X1 a X21", "X2 a X1", ""])
def test_a_stand_in_that_is_lost_doubled_or_out_of_order_brings_another_way(french, faulty):
    turns = translate(*sentences(french, "Give %s to %d."), french.task.vocabulary)
    assert next(turns) == ["Give X1 to X2."]
    assert turns.send([Translated(faulty, False)]) == ["Give Z1Q to Z2Q."]
    assert turns.send([Translated(faulty, False)]) == ["Give", "to"]
    with pytest.raises(StopIteration) as finished:
        turns.send([Translated("Donnez.", False), Translated("", False)])
    assert finished.value.value == ("Donnez %s to %d.", False, True)


def test_markers_go_around_a_word_even_if_the_translation_has_none_for_theirs(french):
    (text,) = results(french, ["To keep him alive, well, there's no reason to keep ~~him~~ alive."])
    assert re.search(r"~~\w[^~]*\w~~", text)


def test_an_abbreviation_in_a_script_without_case_is_not_a_sentence_in_capitals():
    assert not is_in_capitals(Sentence((0, 9), [Part.prose("NASA 訪問北京")], {}))
    assert is_in_capitals(Sentence((0, 6), [Part.prose("STRAßE FREI")], {}))


def test_no_word_is_joined_to_a_link(hub):
    (text,) = run(Translation, hub(T5), ["Use the https://example.com/form page."], source_lang="en", target_lang="de")
    assert "https://example.com/form" in text.rstrip(".").split()


def test_the_unknown_token_is_shown_and_reported(hub):
    german = runner(Translation, hub(T5), {"on_error": "report"}, source_lang="en", target_lang="de")
    rows = german.run(["Open the door.", "Thank you."]).to_pylist()
    assert [(row["result"], row["truncated"]) for row in rows] == [
        ("\ufffdffne die Tür.", True),
        ("Vielen Dank.", False),
    ]
    assert german.counters.cuts == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tokenizer_marks_its_unknown_token(tiny, family):
    tokenizer, spec = tiny(family).task.model.tokenizer, tiny(family).task.spec.tokenizer
    first, second = tokenizer.encode(["The shop", "opens"]).tolist()
    ids = [*first, spec.unknown_id, *second, *spec.single.specials[1]]
    assert tokenizer.decode([ids], marks_unknown=True) == ["The shop\ufffd opens"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_each_span_and_counts_the_other_way(tiny, family):
    ours = tiny(family)
    controls = list(ours.task.spec.tokenizer.control_tokens)
    spans = [*SPANS, *controls[:3], *controls[-3:]]
    texts, before = [f"The shop {span} opens." for span in spans], ours.counters.fallback_sentences
    first, second = (part.rstrip(".") for part in ours.run(["The shop", "opens."]).to_pylist())
    assert [text.rstrip(".") for text in ours.run(texts).to_pylist()] == [f"{first} {span} {second}" for span in spans]
    assert ours.counters.fallback_sentences - before == len(set(spans))


def test_a_language_token_in_the_text_stays_text(translator):
    ours = runner(Translation, translator("marian", targets=("fra", "spa")), target_lang="es")
    french = ours.task.spec.tokenizer.control_tokens[">>fra<<"]
    texts = [">>fra<< The shop opens.", "The shop >>fra<< opens."]
    assert french not in ours.task.encode([texts]).sequences.ids
    assert [text.count(">>fra<<") for text in ours.run(texts).to_pylist()] == [1, 1]


_PROSE = st.sampled_from(["The shop opens", "at nine.", "Bring your card,", "GOOD FILM", "the dogs"])
_MARKED = st.recursive(
    _PROSE,
    lambda inner: st.builds("<{0}>{1}</{0}>".format, st.sampled_from("bia"), st.lists(inner, max_size=3).map(" ".join)),
    max_leaves=4,
)
_PARAGRAPHS = st.lists(st.lists(_PROSE | _MARKED | st.sampled_from(SPANS), min_size=1, max_size=6), max_size=3)


@pytest.mark.parametrize("family", ["marian", "nllb"])
@given(_PARAGRAPHS)
def test_any_text_keeps_its_spans_its_tags_and_its_paragraphs(tiny, family, paragraphs):
    text = "\n\n".join("The shop " + ", ".join(items) for items in paragraphs)
    translated = tiny(family).run([text]).to_pylist()[0].split("\n\n")
    for before, after in zip(text.split("\n\n"), translated, strict=True):
        assert [after.count(span) for span in SPANS] == [before.count(span) for span in SPANS]
        assert sorted(re.findall("</?[bia]>", after)) == sorted(re.findall("</?[bia]>", before))


_SCRAPS = [
    *"<>*_`[]()!&;|#\\\n\n\t   .{}/",
    "<b>",
    "</b>",
    "<p>",
    "<br>",
    "&nbsp;",
    "&amp;",
    "](u)",
    "**",
    "~~",
    "\r\n",
]


@given(st.lists(st.sampled_from([*_SCRAPS, "The", "shop", "opens ", " the ", "ř", "👍"]), max_size=40).map("".join))
def test_a_model_that_copies_gives_any_text_back(french, text):
    """Apart from its white space, and the marks of a quotation that a wrap took in."""
    for sentence in sentences(french, text):
        turns = translate(sentence._replace(entities={}), french.task.vocabulary)
        with pytest.raises(StopIteration) as finished:
            asked = next(turns)
            while True:
                asked = turns.send([Translated(source, False) for source in asked])
        ours, theirs = (t.replace("&amp;", "&") for t in (finished.value.value.text, text[slice(*sentence.span)]))
        assert sorted(re.sub(r"[\s>]", "", ours).replace("`", "'")) == sorted(
            re.sub(r"[\s>]", "", theirs).replace("`", "'")
        )


@pytest.mark.parametrize("unit", [*"<@1`*[", "<a ", "<!--", "<b>a", "a@", "a/", "🇫", "µ a ", "a\n", "a\\n", "-"])
def test_time_is_linear_on_hostile_text(french, unit):
    def seconds(length):
        began = time.process_time()
        french.task.encode([[f"See {unit * (length // len(unit))} now."]])
        return time.process_time() - began

    assert seconds(32_000) < 24 * seconds(4_000) + 0.2


def test_a_kept_term_is_found_across_a_wrap(french):
    (text,) = results(french, ["We like the Acme\nCloud very much."])
    assert "Acme Cloud" in text


@pytest.mark.usefixtures("store")
def test_keep_survives_mlflow_and_a_saved_stage(spark, translator, tiny, tmp_path):
    udf, text = translation_udf(translator("marian"), keep=KEEP), "The Acme Cloud opens Sku-7 at nine."
    assert json.loads(json.dumps(udf.model_info)) == udf.model_info
    (expected,) = tiny("marian").run([text]).to_pylist()
    assert (expected.count("Acme Cloud"), expected.count("Sku-7")) == (1, 1)

    logged = mlflow.pyfunc.load_model(log_model(udf, "translator").model_uri)
    assert list(logged.predict(pd.DataFrame({"text": [text]}))["result"]) == [expected]

    frame = spark.createDataFrame([(text,)], "text string")
    Pipeline(stages=[InferenceTransformer(udf)]).fit(frame).save(f"{tmp_path}/saved")
    assert PipelineModel.load(f"{tmp_path}/saved").transform(frame).first()["result"] == expected


@pytest.mark.parametrize("keep", [5, [""], [None], [re.compile(b"a")], {"a": "b"}])
def test_keep_takes_terms_and_patterns_only(translator, keep):
    with pytest.raises(OptionError, match=r"^keep "):
        translation_udf(translator("marian"), keep=keep)


def test_a_wrapped_sentence_gets_the_translation_of_the_whole(translator):
    model, text = translator("marian"), "Bring your card, and leave the dogs outside!"
    assert run(Translation, model, [text.replace(" dogs", "\r\ndogs")]) == generate(model, [text])


def test_a_chunk_does_not_end_at_a_wrap(hub):
    text = "It rains. We will not\nopen the shop.\nDogs stay outside."
    (chunks,) = run(Chunking, hub(T5), [text], max_tokens=10)
    assert [chunk["text"] for chunk in chunks] == ["It rains.", "We will not\nopen the shop.", "Dogs stay outside."]


def test_a_sentence_that_fits_a_chunk_is_whole_at_the_cost_of_overlap(hub):
    first = "We will not be able to\nship the order before Friday."
    second = "Dr. Dvořák has moved to\nLondon because the office in\nParis is closed."
    (chunks,) = run(Chunking, hub(T5), [f"{first} {second} Please call him."], max_tokens=26, overlap=12)
    assert chunks[0]["text"] == first
    assert second in chunks[1]["text"]
    assert chunks[1]["start"] < chunks[0]["end"]
