"""From the code that a user writes to the model's own."""

import pytest

from sparkinfer.tasks.languages import find_code

NLLB = ["pes_Arab", "prs_Arab", "aka_Latn", "twi_Latn", "arb_Arab", "arb_Latn", "zho_Hans", "zho_Hant", "por_Latn"]
OPUS = ["pt", "pt_BR", "pt_br", "pt_PT", "es", "es_MX", "cmn", "cmn_Hans", "cmn_Hant", "srp_Cyrl", "srp_Latn"]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (NLLB, {"fa": "pes_Arab", "fas": "pes_Arab", "fa-IR": "pes_Arab", "fa-AF": "prs_Arab", "prs": "prs_Arab"}),
        (NLLB, {"ak": "aka_Latn", "tw": "twi_Latn", "ar": "arb_Arab", "zh-HK": "zho_Hant", "pt-BR": "por_Latn"}),
        (OPUS, {"pt-BR": "pt_BR", "pt-PT": "pt_PT", "pt-AO": "pt", "por": "pt", "es-MX": "es_MX", "spa": "es"}),
        (OPUS, {"zh-Hans": "cmn_Hans", "zh-CN": "cmn_Hans", "zh-TW": "cmn_Hant", "sr-Latn": "srp_Latn"}),
        (["por", "pob"], {"pt-BR": "pob", "pt": "por"}),
    ],
)
def test_the_code_that_spells_out_what_was_asked_wins_in_any_order(codes, expected):
    for ordered in (codes, codes[::-1]):
        assert {language: find_code(language, ordered) for language in expected} == expected
