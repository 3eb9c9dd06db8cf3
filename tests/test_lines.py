"""In the examples, "~" is a line break that wraps a sentence, and any other is kept."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkinfer.tasks.line_wraps import find_wraps, unwrap


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "example",
    [
        "We will not~open the shop tomorrow.",
        "we will not~open the shop tomorrow",
        "The shop~opens at nine.\nDogs stay outside.",
        "Yesterday we spoke with Angela~Merkel about the budget.",
        "I met Angela~Merkel in Berlin.",
        "Last week the whole team visited~Paris and Rome.",
        "Martin told~CNN that he had asked for it.",
        "Until recently,~Airbus was stressing the need.",
        "Chirac, the Prime~Minister, who was~there, left.",
        "They sell the world's first glowing ice cream~- using jellyfish.",
        "Please ask Dr.~Smith about it.",
        "The price of the ticket rose by~20 percent.",
        "It is a well-~known fact.",
        "KEEP OUT OF~REACH OF CHILDREN",
        "Wir werden den Laden morgen wegen der~Inventur nicht öffnen.",
        "由于天气原因我们明天将不会~开放商店，请各位顾客谅解。",
        "- We will not~open tomorrow.\n- Dogs stay outside.",
        "Hi Anna,\nthanks for the parcel, which~came today.\nBest regards,\nPeter Miller\nSales\npm@example.org",
        "Thanks Anna\n\nPeter will call.",
        "Thanks Anna\nPeter will call.",
        "Anna Smith\nPeter Miller\nJohn Doe",
        "milk\neggs\nbrown bread",
        "fix the login page\nupdate the docs\nrelease it",
        "Free shipping on all orders\nReturns within thirty days\nSecure payment by card",
        "Acme Ltd\n12 High Street\nLondon SW1A 1AA\nUnited Kingdom",
        "John Smith,\n12 High Street,\nLondon.",
        "Jane Doe\nWidgets Inc.\n500 Main Street",
        "John Miller Jr.\nHead of sales, Widgets Inc.\nwww.example.com",
        "Anna Li, Ph.D.\nSenior research engineer\nAcme Corp.\n12 Oak Dr.\nWashington, D.C.\nU.S.A.",
        "Widgets Inc.\nThis message is private.",
        "Widgets Inc.~sells them.",
        "John F.~Kennedy was there.",
        "- Needs no database~  or other service\n- Small\n  - and fast",
        "Opening hours\nThe shop opens at nine.",
        "Shipping and returns\nOrders leave our warehouse within two days.",
        "# Notes for the\nusers are below.",
        "Bring these:\n- a card\n- a bag\n1. sign in\n2. pay.",
        "name: the shop\nstatus: closed today.",
        "Name\tPrice\napples\t3.",
        "Printer does not work after the update\nRestarted it twice.",
        "We will not\n\nopen the shop.",
        "We will not\n> open the shop.",
    ],
)
def test_only_the_breaks_inside_a_sentence_are_wraps(example, line_break):
    example = example.replace("\n", line_break)
    assert unwrap(example.replace("~", line_break)) == example.replace("~", " " * len(line_break))


def test_a_wrap_takes_in_the_margin_of_a_quoted_or_indented_line():
    text = "> We will not \n> open the shop.\n\n  It is\n  closed."
    assert [text[start:end] for start, end in find_wraps(text)] == [" \n> ", "\n  "]


@given(st.lists(st.sampled_from([*"\n\n\n\r\f \t>.,:-", "the", "We", "Dr.", "1. ", "北京", "a@b.c"])).map("".join))
def test_unwrapping_keeps_offsets_words_and_paragraphs(text):
    joined = unwrap(text)
    assert all(a == b or (b == " " and a in "\r\n\t\f >") for a, b in zip(text, joined, strict=True))
    assert joined.count("\n\n") == text.count("\n\n")
