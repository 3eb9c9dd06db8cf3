import json
import re
import subprocess
import sys
import time
from datetime import datetime
from unittest.mock import Mock

import click
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkinfer import question_answering_udf
from sparkinfer.backends.base import Placement
from sparkinfer.cli import inference
from sparkinfer.cli.flags import VERBS
from sparkinfer.runner.counters import Counters
from sparkinfer.runner.runner import Runner
from tests.files import files_in, write
from tests.helpers import generate, pipeline
from tests.tiny import SENTENCES

TEXT = SENTENCES[0]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(f"id,Text\n007,{TEXT}\n008,\n")
    return tmp_path / "in/a.csv"


def test_help_imports_nothing_heavy():
    code = "import sys; from sparkinfer.cli.main import main; main(['--help']); print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {*VERBS, "tune", "prepare", "export", "build-engine", "cache"} <= words
    assert not words & {"pyspark", "numpy", "pyarrow", "torch", "transformers", "huggingface_hub"}


def test_without_an_output_only_the_first_rows_are_run_and_printed(translate, source, marian):
    ran = translate(source, "--rows", 1)
    assert ran.rows == [{"id": "007", "Text": TEXT, "translation": generate(marian, [TEXT])[0]}]
    assert ran.err.startswith("1 row in ")


def test_json_lines_output_keeps_nulls_and_is_replaced_only_when_asked(translate, source, marian, tmp_path):
    out = tmp_path / "out"
    assert translate(source, "-o", out, "--result-column", "french").status == 0
    before = files_in(out)
    assert "--overwrite" in translate(source, "-o", out).refusal
    failing = ("--max-length", 3, "--long-text", "error")
    assert "--on-error" in translate(source, "-o", out, "--overwrite", *failing).refusal
    assert files_in(out) == before
    ran = translate(source, "-o", out, "--output-format", "jsonl", "--overwrite")
    assert re.match(r"2 rows in .* rows/s\): 0 failed, \d cut, 1 null", ran.err)
    assert [json.loads(line) for file in out.glob("*.json") for line in file.read_text().splitlines()] == [
        {"id": "007", "Text": TEXT, "translation": generate(marian, [TEXT])[0]},
        {"id": "008", "Text": None, "translation": None},
    ]
    assert not list(out.rglob("*.parquet"))


def test_parquet_keeps_its_other_columns(spark, command, encoder, tmp_path):
    model = encoder("bert", "sequence")
    table = pa.table({"a.b": [TEXT], "n": pa.array([7], pa.int16()), "day": [datetime(1, 1, 1).date()]})
    for name, moment in {"until": datetime(9999, 12, 31), "since": datetime(1500, 1, 1, 0, 0, 0, 1)}.items():
        table = table.append_column(name, pa.array([moment], pa.timestamp("us", "UTC")))
    pq.write_table(table, tmp_path / "a.parquet")
    ran = command("classify", tmp_path / "a.parquet", "-m", model, "-c", "a.b", "-o", tmp_path / "out")
    assert ran.status == 0, ran.err
    written = pq.read_table(tmp_path / "out")
    assert written.select(table.column_names).equals(table)
    expected = pipeline("text-classification", model)(TEXT)[0]
    assert written["prediction"].to_pylist() == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.parametrize(
    ("line", "head", "arguments"),
    [
        (
            "translate --source-lang en --target-lang fr --prefix a --num-beams 2 --max-new-tokens 5",
            None,
            {"source_lang": "en", "target_lang": "fr", "prefix": "a", "num_beams": 2, "max_new_tokens": 5},
        ),
        ("summarize --prefix a --num-beams 2", None, {"prefix": "a", "num_beams": 2}),
        ("ner", "token", {}),
        ("ner --aggregation max --ignore-labels O,LOC", "token", {"aggregation": "max", "ignore_labels": ["O", "LOC"]}),
        ("redact --labels per,email --labels IP", "token", {"labels": ["per", "email", "IP"]}),
        ("classify --top-k 2", "sequence", {"top_k": 2}),
        (
            "embed --prompt b: --normalize --dimensions 4 --pooling cls",
            "embedding",
            {"prompt": "b:", "normalize": True, "dimensions": 4, "pooling": "cls"},
        ),
        (
            "answer --question a --max-answer-len 3 --handle-impossible-answer",
            "span",
            {"max_answer_len": 3, "handle_impossible_answer": True},
        ),
    ],
    ids=range(8),
)
def test_each_verbs_flags_reach_its_task(spark, command, encoder, marian, tmp_path, monkeypatch, line, head, arguments):
    monkeypatch.setattr(inference, "as_udf", stop := Mock(side_effect=click.Abort))
    write(tmp_path, {"a.txt": TEXT})
    ran = command(*line.split(), tmp_path / "a.txt", "-m", encoder("bert", head) if head else marian)
    assert "Interrupted" in ran.refusal
    assert stop.call_args.args[0].arguments == arguments


def test_what_is_to_be_kept_is_not_translated(translate, tmp_path):
    write(tmp_path, {"a.txt": "Acme Cloud\nSKU-12"})
    keep = ("--keep", "Acme Cloud", "--keep-pattern", r"SKU-\d+")
    assert [row["translation"] for row in translate(tmp_path / "a.txt", *keep).rows] == ["Acme Cloud", "SKU-12"]
    assert "no regular expression" in translate(tmp_path / "a.txt", "--keep-pattern", "(").refusal


def test_redacting_needs_no_model_and_leaves_the_text_out(spark, command, tmp_path):
    write(tmp_path, {"in/a.csv": "id,text\n007,Mail anna@example.org from 192.0.2.7\n"})
    assert command("redact", tmp_path / "in").rows == [{"id": "007", "redacted": "Mail [EMAIL] from [IP]"}]
    assert "needs a model" in command("redact", tmp_path / "in", "--labels", "PER").refusal

    line = ("redact", tmp_path / "in", "--result-column", "text", "--labels", "email")
    line += ("-o", tmp_path / "out.jsonl", "--checkpoint", tmp_path / "checkpoint")
    assert command(*line).err.startswith("1 row in ")
    assert spark.read.json(str(tmp_path / "out.jsonl")).collect() == [("007", "Mail [EMAIL] from 192.0.2.7")]
    (tmp_path / "in/a.csv").rename(tmp_path / "in/b.csv")
    assert "it was renamed" in command(*line).refusal


def test_a_question_is_asked_of_every_row_or_read_from_a_column(spark, command, encoder, tmp_path):
    model, question = encoder("bert", "span"), "Who is it?"
    write(tmp_path, {"a.jsonl": json.dumps({"text": TEXT, "asked": question})})
    line = ("answer", tmp_path / "a.jsonl", "-m", model)
    for asked, may_be_empty in [(("--question", question), False), (("--question-column", "Asked"), True)]:
        (row,) = command(*line, *asked, *["--handle-impossible-answer"] * may_be_empty).rows
        udf = question_answering_udf(model, handle_impossible_answer=may_be_empty)
        assert row["answer"] == pytest.approx(
            Runner(udf.job, Placement()).run([question], [TEXT]).to_pylist()[0], abs=1e-5
        )
    assert "either --question or" in command(*line).refusal


def test_tables_are_read_and_written(spark, translate):
    spark.sql("CREATE TABLE cli_in USING parquet AS SELECT 'Good.' AS text")
    assert translate("table:cli_in", "-o", "table:cli_out").status == 0
    assert spark.table("cli_out").columns == ["text", "translation"] and spark.table("cli_out").count() == 1
    assert "--overwrite" in translate("table:cli_in", "-o", "table:cli_out").refusal
    assert "holds, the input" in translate("table:cli_in", "-o", "table:default.CLI_IN", "--overwrite").refusal


def test_a_table_can_be_the_input_and_the_output_of_a_checkpointed_run(spark, translate, tmp_path):
    spark.sql("CREATE TABLE cli_source USING parquet AS SELECT 'Good.' AS text")
    arguments = ("table:cli_source", "-o", "table:cli_sink", "--checkpoint", tmp_path)
    assert translate(*arguments).err.startswith("1 row in ")
    spark.sql("INSERT INTO cli_source VALUES ('Who?')")
    assert translate(*arguments).err.startswith("1 row in ")
    assert sorted(row.text for row in spark.table("cli_sink").collect()) == ["Good.", "Who?"]


def test_the_input_is_never_overwritten(translate, source, tmp_path):
    (tmp_path / "link").symlink_to(source.parent)
    for output in (source, tmp_path / "link"):
        assert "holds, the input" in translate(source, "-o", output, "--overwrite").refusal
    assert "inside the input" in translate(source.parent, "-o", source.parent / "out").refusal
    assert "--result-column" in translate(source, "--result-column", "ID").refusal
    assert source.exists()


def test_mistakes_get_one_line_that_names_a_flag(translate, source):
    assert "--batch-size" in translate(source, "--batch-size", 0).refusal
    assert "nothing at" in translate(source.with_name("b.csv")).refusal
    assert "--max-length 9999" in translate(source, "--max-length", 9999).refusal


def test_a_failed_row_stops_the_run_unless_told(translate, source, tmp_path):
    arguments = (source, "--max-length", 3, "--long-text", "error", "-o", tmp_path / "out")
    assert "--on-error 'null'" in translate(*arguments).refusal
    assert ": 1 failed" in translate(*arguments, "--on-error", "null").err


def test_progress_shows_the_rows_that_are_done(monkeypatch, capsys):
    monkeypatch.setattr(inference, "_SECONDS_BETWEEN_LOG_LINES", 0.01)
    monkeypatch.setattr(inference, "metrics", lambda _: Counters(rows=1000))
    shown = ""
    with inference._progress(object(), 4000):
        for _ in range(1000):
            time.sleep(0.01)
            if "\n" in (shown := shown + capsys.readouterr().err):
                break
    assert "1,000 of 4,000 rows (25%)" in shown
