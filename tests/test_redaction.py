"""`redaction_udf`: what its patterns find and leave, what it does with a model's entities, and where it runs."""

import re
from random import Random

import mlflow
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml import Pipeline, PipelineModel

from benchmarks import personal_data
from sparkinfer import ModelError, OptionError, RowError, metrics, redaction_udf
from sparkinfer.ml import InferenceTransformer
from sparkinfer.mlflow import log_model
from tests.helpers import NER, collected, pipeline
from tests.test_ner import ODD
from tests.test_saving import results
from tests.tiny import SENTENCES

MASK = re.compile(r"\[(?:PER|LOC|EMAIL|PHONE|CARD|IBAN|IP|SSN)\]")


@pytest.fixture(scope="module")
def mask():
    udf = redaction_udf(on_error="raise")
    return lambda text: results(udf, [text])[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to o'neil+x@mail.example.co.uk.", "Write to [EMAIL]."),
        ("see...anna@example.com,'bo@bücher.de'", "see...[EMAIL],'[EMAIL]'"),
        ('<a href="mailto:a@b.io?cc=c@d.io">', '<a href="mailto:[EMAIL]?cc=[EMAIL]">'),
        ('"john doe"@my_host.example.com', "[EMAIL]"),
        ("2125550123@txt.example.net", "[EMAIL]"),
        ("a" * 100 + "@example.com", "[EMAIL]"),
        ("请联系zhang@example.com或13123456789。", "请联系[EMAIL]或[PHONE]。"),
        ("(212) 555-0123 x45, 1-800-555-0199 or 555-123-4567.", "[PHONE], [PHONE] or [PHONE]."),
        ("+44 (0)20 7946 0958 / 020 7946 0958 (+33 1 23 45 67 89)", "[PHONE] / [PHONE] ([PHONE])"),
        ("+44 7700 900123, 0049 30 123456, 030/1234567", "[PHONE], [PHONE], [PHONE]"),
        ("Call me on 555-0123. Tel.: 912 345 678", "Call me on [PHONE]. Tel.: [PHONE]"),
        ("+1\xa0212\u2011555\u20110123 ０３－１２３４－５６７８", "[PHONE] [PHONE]"),
        ("> It is +44 20\r\n> 7946 0958 now", "> It is [PHONE]\r\n> [PHONE] now"),
        ("4111 1111 1111 1111 5500-0000-0000-0004 378282246310005", "[CARD] [CARD] [CARD]"),
        ("card #4111111111111111 12/27, order 3782 822463 10005", "card #[CARD] 12/27, order [CARD]"),
        ("IBAN:de89 3704 0044 0532 0130 00 and BE68539007547034 too", "IBAN:[IBAN] and [IBAN] too"),
        ("http://10.0.0.1:8080/a 10.0.0.1-10.0.0.9.", "http://[IP]:8080/a [IP]-[IP]."),
        ("[2001:db8::1]:443, ::1 and ::ffff:192.0.2.1.", "[[IP]]:443, [IP] and [IP]."),
        ("tax id: 536-90-4399, 536 90 4399, SSN# 536904399", "tax id: [SSN], [SSN], SSN# [SSN]"),
    ],
)
def test_values_are_masked_whole_and_what_is_around_them_stays(mask, text, expected):
    assert mask(text) == expected


def marked(text):
    """`«LABEL:value»` as the text with the value, and as the text with the label."""
    return re.sub("«[A-Z]+:|»", "", text), re.sub("«([A-Z]+):[^»]*»", r"[\1]", text)


@pytest.mark.parametrize(
    "text",
    [
        # Escapes, and what only looks like one.
        r'{"body":"Call me:\n«PHONE:212-555-0123»\nCard:\n«CARD:4111 1111 1111 1111»"}',
        r'{"body":"Hi,\n«EMAIL:ann@example.com»\t«IP:192.0.2.1»\r\n«EMAIL:m\u00fcller\u0040example.com»\ud83d"}',
        r'"T:\n«PHONE:\u002B44 20»\n«PHONE:7946 0958», \"«PHONE:030\/1234567»\" \\n«SSN:536-90-4399»"',
        r"C:\«EMAIL:tom@example.com» D:\Users\«EMAIL:nina@example.com» \\host\Mail\«EMAIL:rob@example.com»",
        r'"C:\\Users\\«EMAIL:tom@example.com»\n«PHONE:212-555-0123»"',
        r'{"a":"Plan B:\n«EMAIL:ann@example.com» IBM\t«EMAIL:bo@example.com»\f«PHONE:212-555-0123»"}',
        r"CORP\«EMAIL:tom@example.com» wrote b'caf\xc3\xa9\n«PHONE:212-555-0123»'",
        "email=«EMAIL:jane.doe%40example.com»&x=1&to=«EMAIL:a+b@example.com»&cc=«EMAIL:j%C3%BC%2540example.com»",
        "phone=«PHONE:%2B14155552671»&cc=«CARD:4111+1111+1111+1111»&q=at%20«PHONE:%28212%29+555-0123»",
        "LIKE '%«PHONE:2125550123»%', 5%«PHONE:4155552671»",
        "«PHONE:+44&nbsp;20&nbsp;7946&nbsp;0958» &lt;«EMAIL:ann&#64;example.com»&gt; &#1;«EMAIL:a&amp;#x40;b.io»",
        # A word decides only for the number that it labels.
        "Card used for this order: «CARD:4111111111111111». The card on the invoice is «CARD:4111111111111111»",
        "Contact number for the order: «PHONE:07911 123456». Thanks for your order\n«PHONE:020 7946 0958»",
        "Thanks for your order. «PHONE:020 7946 0958». Great product, «PHONE:2125550123»",
        "Call me about order 4155552671, or about order number: 4155552671. Order no.:\n4155552671",
        '{"orderId":4155552671,"appVersion":"4.2.1.7","callerId":"«PHONE:4155552671»"}',
        '{"phoneNumber":"«PHONE:912345678»","customerSsn":"«SSN:536904399»"}',
        '<td>Order</td><td class="n">4155552671</td> <b>SSN:</b> «SSN:536904399»',
        "<th>Order</th></tr><tr><td>«PHONE:4155552671»</td> <id>7</id><home>«PHONE:4155552671»</home>",
        "My number is «PHONE:9876543210». Customer number: 2125550123. Customer: «PHONE:2125550123»",
        "Call «PHONE:98765 43210» or «PHONE:9876543210». «PHONE:0 (532) 123 45 67», commande n° 0612345678",
        "Card charged for order #«CARD:4111111111111111». Phone (for order): «PHONE:07911 123456»",
        "<td>Order</td>\n    <td>4155552671</td><th>SSN</th>\n            <td><b>«SSN:536904399»</b></td>",
        '<input name="ssn" value="«SSN:536904399»">',
        "Account number «CARD:4111111111111111»",
        '"GET /big.iso HTTP/1.1" 200 2147483648 "GET / HTTP/2" 206 5551234',
        "Upgraded from 4.2.1.6 to 4.2.1.7. IP updated from «IP:192.0.2.1» to «IP:192.0.2.2»",
        # Wraps, other scripts and unusual spellings.
        "call «PHONE:212-555-»\n«PHONE:0123», card «CARD:4111-1111-»\r\n> «CARD:1111-1111»",
        "ssn «SSN:536-90-»\n«SSN:4399», «IBAN:BE68-5390-»\n«IBAN:0754-7034», «EMAIL:anna@»\n«EMAIL:example.com»",
        "«PHONE:010-1234-5678»로 연락주세요 카드 «CARD:4111-1111-1111-1111»입니다 «EMAIL:minsu@example.kr»로",
        "Tel: «PHONE:0470/12.34.56», Celular: «PHONE:(11) 9 8765-4321», Tlf. «PHONE:20 12 34 56»",
        "https://wa.me/«PHONE:447911123456» ☎️«PHONE:020 7946 0958» ✉️«EMAIL:ann@example.com»",
        "IBAN«IBAN:GB82WEST12345698765432», Tel«PHONE:02079460958», visa«CARD:4111111111111111»",
        "Card: «CARD:4111/1111/1111/1111», «CARD:41111111 11111111», «CARD:4111_1111_1111_1111»",
        "«CARD:4111\u200b1111\u200b1111\u200b1111», «PHONE:212-\u200b555-\u200b0123»",
        "tcpdump «IP:192.0.2.4».51234 > «IP:192.0.2.5».443: «IP:192.168.001.010», 10.000.000.000",
        "Tel «PHONE:+49 30 123456»\n10115 Berlin, or «PHONE:+49 30 1234»\n«PHONE:5678» Thanks",
        "«EMAIL:anna.smith-»\n«EMAIL:jones@example.com», «EMAIL:a@my-»\n«EMAIL:firm.io», «EMAIL:ann\u200b@example.com»",
        "Mail «EMAIL:ann@example.com».Thanks for helping «EMAIL:Ann@Mail.Example.Com»",
    ],
)
def test_values_in_messy_text_are_masked_and_no_more(mask, text):
    given, expected = marked(text)
    assert mask(given) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Order 2125550123, #4111111111111111, 112-1234567-1234567, ORD-2024-001234, item 536904399",
        "4111 1111 1111 1112, DE89 3704 0044 0532 0130 01, 000-12-3456, 256.1.1.1",
        "2024-01-05 10:30:15, 05.01.2024 12 items, 01/02/2024-03/04/2024, 1914-1918, 0900-1700, 08.30-17.00",
        "$2125550123, 1,234,567.89, 1.200.150.100 €, 43 012 669 504, +1 000 000, 0.2125550123",
        "version 1.2.3.4, v10.0.0.1, 1.2.3.4.5, 3.11.4, Chrome/120.0.0.0, numpy==1.2.3.4, react@18.2.0",
        "ISBN 978-0-306-40615-7, Boston 02134-1234, +40.712776, -74.005974, 1700000000",
        "items[1::2], std::vector, Face::add, 00:1a:2b:3c:4d:5e, logo@2x.png, @anna",
        "9400 1000 0123 4567 8901 23, 550e8400-e29b-41d4-a716-446655440000",
        "12/05/2023 0930, 05 01 2024 10, 2024-01-05T10:30:15.123456+01:00, 05 Jan 2024 10:30:15 +0100",
        "020\n7946\n0958",
        "",
        " \n\n",
    ],
)
def test_other_numbers_stay(mask, text):
    assert mask(text) == text


@pytest.mark.parametrize("kind", personal_data.VALUES)
def test_generated_values_are_masked_alone_and_beside_others(kind):
    random, udf = Random(0), redaction_udf()
    for place in (personal_data.alone, personal_data.beside_another):
        texts, expected = zip(*(place(random, *personal_data.VALUES[kind]) for _ in range(200)), strict=True)
        assert sum(a == b for a, b in zip(results(udf, texts), expected, strict=True)) >= 198


def test_any_text_keeps_its_lines_and_loses_its_values_and_only_whole_words(encoder):
    udf = redaction_udf(pipeline("ner", encoder("roberta", "token"), aggregation_strategy="simple"), on_error="raise")
    values = st.sampled_from(["anna@example.com", "+44 20 7946 0958", "4111111111111111", "10.0.0.1", "536-90-4399"])

    @given(ODD, values, st.lists(st.sampled_from([*SENTENCES[:8], "\n", "\r\n\r\n"]), max_size=9).map(" ".join))
    def check(odd, value, prose):
        text = f"{odd}; {value}; {prose}"
        masked = results(udf, [text])[0]
        assert value not in masked
        assert re.findall("[\r\n]", masked) == re.findall("[\r\n]", text)
        rest = iter(text)
        assert all(character in rest for character in MASK.sub("", masked))
        assert set(re.findall("[a-zA-Zéöü]+", MASK.sub(" ", masked))) <= set(re.findall("[a-zA-Zéöü]+", text))

    check()


def test_a_real_model_masks_names_beside_the_patterns_to_the_end_of_a_long_text(hub):
    text = "Anna Smith-Jones of Paris wrote from anna.smith@example.com to Sean O'Brien's desk.\n"
    wrapped = "The letter was signed on Monday by Angela\nMerkel, who then left for the day."
    assert results(redaction_udf(hub(NER)), [text * 25, wrapped]) == [
        "[PER] of [LOC] wrote from [EMAIL] to [PER]'s desk.\n" * 25,
        "The letter was signed on Monday by [PER]\n[PER], who then left for the day.",
    ]
    only_two = redaction_udf(hub(NER), labels=["b-loc", "email"])
    assert results(only_two, [text]) == ["Anna Smith-Jones of [LOC] wrote from [EMAIL] to Sean O'Brien's desk.\n"]


def test_a_real_model_masks_names_beside_symbols_behind_escapes_and_across_hyphens(hub):
    texts = [
        "Thanks «PER:Anna Smith»😀",
        "Thanks «PER:Sarah»❤️",
        "Thanks «PER:Sarah»1️⃣",
        "👋«PER:John Miller» here",
        "❤️«PER:John Miller» here, →«PER:Anna Smith»™ there",
        r'{"body":"Thanks,\n«PER:Anna Smith»"}',
        r"I spoke to «PER:J\u00fcrgen M\u00fcller»\ud83d\ude00 today",
        "<p>I spoke to «PER:Sean&nbsp;O&#39;Brien» today</p>",
        "I spoke to «PER:Anna Schnei-»\n«PER:der» today",
        "I spoke with «PER:J. R. Smith» today.",
        "«PER:J. R. Smith»",
    ]
    given, expected = zip(*map(marked, texts), strict=True)
    assert results(redaction_udf(hub(NER)), given) == list(expected)


def test_mistakes_are_refused_at_the_call(encoder):
    model, unnamed = encoder("bert", "token"), encoder("bert", "token", ["LABEL_0", "LABEL_1"])
    for arguments, message in [
        ({"labels": ["PER"]}, "without a model. 'PER' needs a model"),
        ({"model": model, "labels": "email,PERSON"}, "'PERSON'.*Did you mean 'PER'"),
        ({"model": model, "labels": ["O"]}, "No entity is labelled 'O'"),
        ({"labels": []}, "nothing would be masked"),
        ({"model": model, "long_text": "truncate"}, "unmasked"),
        ({"backend": "onnx"}, "no backend to choose"),
        ({"lables": ["IP"]}, "Unknown option"),
    ]:
        with pytest.raises(OptionError, match=message):
            redaction_udf(**arguments)
    with pytest.raises(ModelError, match=r"id2label.*labels="):
        redaction_udf(unnamed)
    assert results(redaction_udf(unnamed, ["IP"]), ["At 10.0.0.1"]) == ["At [IP]"]


def test_a_row_that_fails_is_null_unless_on_error_says_otherwise(encoder):
    texts, model = [" ".join(SENTENCES), b"\xff", None], encoder("bert", "token")
    assert results(redaction_udf(model, long_text="error"), texts) == [None] * 3
    assert results(redaction_udf(on_error="report"), texts[1:2]) == [
        {"result": None, "error": "The text is not valid UTF-8.", "truncated": False}
    ]
    with pytest.raises(RowError, match="not valid UTF-8"):
        results(redaction_udf(on_error="raise"), texts)


TEXTS = [f"{SENTENCES[2]} Ask a@b.io\nor 10.0.0.1.", ""]


@pytest.fixture(scope="module", params=["patterns alone", "with a model"])
def udf(request, encoder):
    if request.param == "patterns alone":
        return redaction_udf(labels="email")
    return redaction_udf(encoder("bert", "token"), ["PER", "LOC", "EMAIL"], batch_size=2)


@pytest.fixture(scope="module")
def expected(udf):
    masked = results(udf, TEXTS)
    assert "[EMAIL]\n" in masked[0]
    assert "[IP]" not in masked[0]
    assert (SENTENCES[2] in masked[0]) == (not udf.job.files)
    return masked


@pytest.fixture(scope="module")
def frame(spark):
    return spark.createDataFrame([(text,) for text in TEXTS], "text string")


def test_it_runs_in_sql_and_in_a_stream(spark, frame, udf, expected, tmp_path):
    spark.udf.register("hide", udf)
    assert collected(spark.sql("SELECT hide(text) FROM {frame}", frame=frame)) == expected
    assert metrics(udf).rows == 2
    frame.write.parquet(f"{tmp_path}/in")
    stream = spark.readStream.schema("text string").parquet(f"{tmp_path}/in").select(udf("text").alias("masked"))
    writer = stream.writeStream.trigger(availableNow=True).option("checkpointLocation", f"{tmp_path}/state")
    writer.start(f"{tmp_path}/out", format="parquet").awaitTermination()
    assert collected(spark.read.parquet(f"{tmp_path}/out")) == expected


def test_it_is_saved_as_a_stage(frame, udf, expected, tmp_path):
    Pipeline(stages=[InferenceTransformer(udf)]).fit(frame).save(f"{tmp_path}/saved")
    assert collected(PipelineModel.load(f"{tmp_path}/saved").transform(frame).select("result")) == expected


@pytest.mark.usefixtures("store")
def test_it_is_logged_to_mlflow(spark, frame, udf, expected):
    uri = log_model(udf, f"masker{len(udf.job.files)}").model_uri
    assert list(mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"text": TEXTS}))["result"]) == expected
    assert results(redaction_udf(uri), TEXTS) == expected
    assert collected(frame.select(mlflow.pyfunc.spark_udf(spark, uri)("text")["result"])) == expected
