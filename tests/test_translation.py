import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer import OptionError, RowError
from sparkinfer.backends.packed.decoder.model import PackedDecoder
from sparkinfer.tasks.languages import find_code
from sparkinfer.tasks.line_wraps import LINE_BREAKS, unwrap
from sparkinfer.tasks.sentences import split_evenly, split_sentences
from sparkinfer.tasks.translation import Translation
from tests.helpers import T5, generate, run, runner
from tests.tiny import SENTENCES

TEXTS = [text for text in SENTENCES if len(text) < 46]
EN_DE = {"source_lang": "en", "target_lang": "de"}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("family", "keywords", "ours", "prefix", "reference"),
    [
        ("t5", {}, EN_DE, "en to de: ", {}),
        ("marian", {"forced_eos_token_id": 0}, {}, "", {}),
        ("marian", {"targets": ("fra", "spa")}, {"target_lang": "es"}, ">>spa<< ", {}),
        ("m2m_100", {}, EN_DE, "", {"source": "en", "forced_bos_token_id": "__de__"}),
        ("nllb", {}, EN_DE, "", {"source": "eng_Latn", "forced_bos_token_id": "deu_Latn"}),
        ("mbart50", {}, EN_DE, "", {"source": "en_XX", "forced_bos_token_id": "de_DE"}),
        ("mbart", {}, EN_DE, "", {"source": "en_XX", "decoder_start_token_id": "de_DE"}),
        ("bart", {}, {"prefix": ""}, "", {}),
        ("pegasus", {}, {"prefix": "Say: "}, "Say: ", {}),
    ],
)
def test_each_family_matches_generate_on_each_backend(translator, beams, family, keywords, ours, prefix, reference):
    model = translator(family, **keywords)
    settings = {"num_beams": beams, "early_stopping": beams > 1}
    expected = generate(model, [prefix + text for text in TEXTS], **reference, **settings)
    assert len(set(expected)) > 2
    for backend, chosen in (("auto", "packed"), ("ctranslate2",) * 2, ("transformers",) * 2):
        translation = runner(Translation, model, {"backend": backend, **settings}, on=chosen, **ours)
        assert translation.run(TEXTS).to_pylist() == expected, backend
        assert translation.task.spec.tokenizer.kind != "transformers"


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"no_repeat_ngram_size": 2, "min_new_tokens": 6, "suppress_tokens": [40, 41]}, "ctranslate2"),
        ({"min_length": 9, "max_new_tokens": 12}, "ctranslate2"),
        ({"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}, "ctranslate2"),
        (
            {"num_beams": 3, "no_repeat_ngram_size": 2, "renormalize_logits": True, "early_stopping": True},
            "ctranslate2",
        ),
        ({"num_beams": 3, "no_repeat_ngram_size": 2}, "packed"),
        ({"repetition_penalty": 1.5}, "packed"),
    ],
)
def test_a_gpu_takes_ctranslate2_only_where_the_settings_map(translator, settings, backend):
    model = translator("marian")
    assert runner(Translation, model, settings, on="packed").job.info()["backend_on_gpu"] == backend
    assert run(Translation, model, TEXTS, options=settings | {"backend": backend}) == generate(model, TEXTS, **settings)


def test_keywords_override_the_models_settings(translator):
    model = translator("marian", num_beams=3, early_stopping=True)
    greedy = generate(model, TEXTS, num_beams=1)
    assert run(Translation, model, TEXTS) == generate(model, TEXTS) != greedy
    for backend in ("ctranslate2", "transformers"):
        assert run(Translation, model, TEXTS, options={"num_beams": 1, "backend": backend}) == greedy


def test_the_old_default_of_20_tokens_is_no_limit(translator):
    assert runner(Translation, translator("marian", max_length=20)).task.settings["max_new_tokens"] == 127


def test_ctranslate2_is_refused_where_it_would_differ(translator):
    with pytest.raises(OptionError, match=r"repetition_penalty=1\.5 has no exact counterpart"):
        runner(Translation, translator("marian"), {"backend": "ctranslate2", "repetition_penalty": 1.5})


def test_t5_uses_the_prefix_and_beams_that_it_declares(hub):
    texts = SENTENCES[:4]
    prompts = [f"translate English to French: {text}" for text in texts]
    expected = generate(hub(T5), prompts, num_beams=4, max_length=300, early_stopping=True)
    assert run(Translation, hub(T5), texts, on="packed", source_lang="en", target_lang="fr") == expected


def test_line_breaks_are_kept_and_a_shared_sentence_is_translated_once(translator, monkeypatch):
    ours = runner(Translation, translator("marian"))
    a, b = ours.run(TEXTS[:2]).to_pylist()
    texts = [f"\n{TEXTS[0]}  {TEXTS[1]}\r\n\r\n  {TEXTS[0]}\n", f" {TEXTS[1]} "]
    sizes = []
    start = PackedDecoder.start
    monkeypatch.setattr(
        PackedDecoder,
        "start",
        lambda self, batch, request: sizes.append(len(batch)) or start(self, batch, request),
    )
    assert ours.run(texts).to_pylist() == [f"\n{a} {b}\r\n\r\n  {a}\n", b]
    assert sizes == [2]


def test_the_source_language_may_be_a_column(translator):
    model = translator("nllb")
    english, french = (run(Translation, model, TEXTS, source_lang=s, target_lang="de") for s in ("en", "fr"))
    row = next(i for i in range(len(TEXTS)) if english[i] != french[i])
    languages = ["en", "fra_Latn", "FR", "deu_Latn", None, "tlh", "my secret text"]
    rows = run(Translation, model, [TEXTS[row]] * 7, languages, options={"on_error": "report"}, target_lang="de")
    assert [r["result"] for r in rows] == [
        english[row],
        french[row],
        french[row],
        TEXTS[row],
        None,
        None,
        None,
    ]
    assert "does not translate from 'tlh'" in rows[5]["error"]
    assert "secret" not in rows[6]["error"]


@pytest.mark.parametrize(
    ("family", "languages", "message"),
    [
        ("marian", {"source_lang": "de"}, "from 'de'. Its sources for this target are en"),
        ("marian", {"target_lang": "de"}, "into 'de'. The model's targets are fr"),
        ("m2m_100", {"source_lang": "en"}, "Pass target_lang"),
        ("mbart50", {"source_lang": "en", "target_lang": "French"}, "into 'French'"),
        ("bart", EN_DE, "Pass prefix="),
    ],
)
def test_a_pair_that_the_model_lacks_is_refused(translator, family, languages, message):
    with pytest.raises(OptionError, match=message):
        runner(Translation, translator(family), **languages)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        *[
            ("zh", "zho_Hans"),
            ("zh-TW", "zho_Hant"),
            ("ar", "arb_Arab"),
            ("no", "nob_Latn"),
            ("fa", "pes_Arab"),
        ],
        *[("sr", "srp_Cyrl"), ("sr-Latn", None), ("ger", "de_DE"), ("pt-BR", "pt"), ("xx", None), ("", None)],
    ],
)
def test_iso_codes_map_to_the_models_own(language, code):
    codes = ["zho_Hant", "zho_Hans", "ary_Arab", "arb_Arab", "nno_Latn", "nob_Latn", "pes_Arab", "srp_Cyrl"]
    assert find_code(language, [*codes, "de_DE", "pt"]) == code


def test_an_overlong_sentence_is_split_further_and_loses_nothing(translator):
    text = "the shop opens, " * 40 + "x" * 100
    task = runner(Translation, translator("marian"), {"max_length": 20}).task
    encoded = task.encode([[text]])
    assert encoded.sequences.lengths.max() <= 20
    assert "".join(text[slice(*piece.span)] for piece in encoded.state.pieces).replace(" ", "") == text.replace(" ", "")
    assert not encoded.cut.any()
    key = "x" * 300
    assert run(Translation, translator("marian"), [f"{text} {key}"], options={"max_length": 20})[0].count(key) == 1
    with pytest.raises(RowError, match="too many for a window of 20"):
        run(Translation, translator("marian"), [text], options={"max_length": 20, "long_text": "error"})


@pytest.mark.parametrize("backend", ["packed", "ctranslate2", "transformers"])
def test_output_that_reaches_the_limit_is_reported_as_cut(hub, backend):
    options = {"max_new_tokens": 8, "on_error": "report", "backend": backend}
    rows = run(Translation, hub(T5), ["Good.", SENTENCES[5]], options=options, **EN_DE)
    assert [row["truncated"] for row in rows] == [False, True]


@given(st.lists(st.sampled_from([*'a.!? \n\r"。北😀\x00', "Dr. ", "The end. ", "x" * 9000]), max_size=30).map("".join))
def test_splitting_loses_no_character(text):
    sentences = split_sentences(text, "en")
    pieces = [piece for span in sentences for piece in split_evenly(text, span, 3)]
    for spans in (sentences, pieces):
        assert "".join("".join(text[start:end].split()) for start, end in spans) == "".join(text.split())
        assert not any(set(unwrap(text)[start:end]) & set(LINE_BREAKS) for start, end in spans)


@pytest.mark.parametrize(
    "sentences",
    [
        ['He said: "The shop opens at nine.', 'Dogs stay outside."', "Then Dr. Li left."],
        ['"Why?" he asked.', "“It's late.", "Go home!”"],
        ["It costs $3.50 (e.g. in the U.S. state of Ohio)."],
    ],
)
def test_sentences_are_split_inside_quotations_too(sentences):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in split_sentences(text, "en")] == sentences
