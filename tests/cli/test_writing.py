import json
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click import ClickException
from pyspark.sql import functions

from sparkinfer.cli import shared_disk
from sparkinfer.cli.main import explain
from sparkinfer.cli.paths import _contains
from sparkinfer.cli.reading import InputFlags, open_input
from sparkinfer.cli.spark_session import session
from sparkinfer.cli.writing import Destination, OutputFlags
from tests.files import files_in, write


@pytest.fixture
def save(spark, tmp_path):
    """Does what the command does, with an SQL expression for a model."""
    write(tmp_path, {"in/a.txt": "one"})

    def run(output, result="upper(text)", source=tmp_path / "in", column="translation", output_format=None, **conf):
        with session(None, conf, tables=False):
            opened = open_input(spark, InputFlags(str(source), "text", None, "utf-8", None, 0))
            destination = Destination(spark, OutputFlags(str(output), output_format, column, True, None, 1, 10), "text")
            destination.check_safe(opened, None)
            destination.check_free()
            destination.write(opened.frame.withColumn(column, functions.expr(result)))

    return run


FAILING = "concat(text, raise_error(text))"


@pytest.mark.parametrize("folder", ["{}", "viewfs:///p"])
def test_an_output_stands_until_its_replacement_is_whole(viewfs, save, tmp_path, folder):
    out = f"{folder.format(tmp_path)}/out"
    save(out, column="mine")
    before = files_in(tmp_path / "out")
    with pytest.raises(Exception, match="one"):
        save(out, FAILING)
    assert files_in(tmp_path / "out") == before
    save(out, "'new'")
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"text": "one", "translation": "new"}]
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]

    for name in ("thesis.docx", ".git/HEAD", "part-notes.json", "_old/a.parquet"):
        before = files_in(tmp_path / "out") | write(tmp_path / "out", {name: "mine"})
        with pytest.raises(ClickException, match=f"it holds .*{name}"):
            save(out)
        assert files_in(tmp_path / "out") == before


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_an_unmarked_folder_is_replaced_only_if_it_has_this_runs_columns(spark, save, tmp_path, kind):
    def spark_writes(name, last):
        spark.sql(f"SELECT 'a' AS text, {last}").write.save(str(tmp_path / name), kind, "append")

    spark_writes("released", "'b' AS translation")
    save(tmp_path / "released")
    assert pq.read_table(tmp_path / "released")["translation"].to_pylist() == ["ONE"]

    spark_writes("released", "'appended' AS translation")
    spark_writes("sales", "'b' AS city")
    spark_writes("scores", "0.5 AS translation")
    spark_writes("faq", "'b' AS answer")
    spark.sql("SELECT 'a' AS term, 'b' AS translation").write.save(str(tmp_path / "glossary"), kind)
    before = files_in(tmp_path)
    for name in ("released", "sales", "scores", "faq", "glossary"):
        with pytest.raises(ClickException, match="another job's rows"):
            save(tmp_path / name)
    assert files_in(tmp_path) == before


def test_a_file_is_never_replaced(save, tmp_path):
    write(tmp_path, {"mine.jsonl": "{}"})
    with pytest.raises(ClickException, match="it is a file"):
        save(tmp_path / "mine.jsonl")


def test_a_table_stands_until_its_replacement_is_whole(spark, save):
    save("table:replaced", column="mine")
    with pytest.raises(Exception, match="one"):
        save("table:replaced", FAILING)
    assert spark.table("replaced").first().mine == "ONE"
    for result in ("'new'", "'newer'"):
        save("table:replaced", result, column=result.strip("'"))
    assert spark.table("replaced").collect() == [("one", "newer")]
    assert [table.name for table in spark.catalog.listTables() if "replaced" in table.name] == ["replaced"]


def test_only_our_own_table_is_replaced(spark, save, tmp_path):
    spark.sql("CREATE TABLE customers USING parquet AS SELECT 'Anna' AS name")
    with pytest.raises(ClickException, match="another job's rows"):
        save("table:customers")
    spark.sql("CREATE TABLE unmarked USING parquet AS SELECT 'a' AS text, 'b' AS translation")
    save("table:unmarked")
    folder = Path(spark.table("unmarked").inputFiles()[0].removeprefix("file://")).parent
    with pytest.raises(ClickException, match="holds, the input"):
        save(folder, source="table:unmarked", column="other")
    with pytest.raises(ClickException, match="inside the input"):
        save(folder / "out", source="table:unmarked", column="other")
    (tmp_path / "link").symlink_to(folder)
    with pytest.raises(ClickException, match="holds, the input"):
        save("table:unmarked", source=tmp_path / "link", column="other")
    write(folder, {"_notes.md": "mine"})
    with pytest.raises(ClickException, match=r"it holds _notes\.md"):
        save("table:unmarked")


def test_the_input_is_known_under_any_spelling(viewfs, save, tmp_path):
    for output in [
        "viewfs:///p",
        "VIEWFS://nn//p/x/../in/",
        "viewfs:/alias/in",
        tmp_path,
        f"file://localhost{tmp_path}",
    ]:
        with pytest.raises(ClickException, match="holds, the input"):
            save(output, source="viewfs://nn/p/in")
    with pytest.raises(ClickException, match="inside the input"):
        save("viewfs:///alias/in/new/out")
    assert files_in(tmp_path) == {"in/a.txt": b"one"}


def test_a_port_or_another_scheme_for_one_store_hides_no_overlap():
    assert _contains("hdfs://NN/p", "hdfs://nn:8020/p/in") and _contains("s3://bucket", "s3a://bucket/in")
    assert not any(
        _contains("hdfs://nn/p", other) for other in ("hdfs://other/p", "hdfs://nn/past", "gs://nn/p", "file:/p")
    )


def test_a_remote_folder_is_read_as_a_local_one_is(viewfs, save, tmp_path, capsys):
    write(tmp_path, {"docs/id=007/a.txt": "one", "docs/_2024.txt": "two"})
    save(tmp_path / "out", source="viewfs:///p/docs")
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"text": "one", "id": "007", "translation": "ONE"}]
    assert "Left out: viewfs://nn/p/docs/_2024.txt." in capsys.readouterr().err
    write(tmp_path, {"docs/_delta_log/0.json": "{}"})
    with pytest.raises(ClickException, match="is a Delta table"):
        save(tmp_path / "out", source="viewfs:///p/docs")


@pytest.mark.parametrize(
    ("name", "output_format"),
    [("out.csv", None), ("OUT.XLSX", None), ("out.jsonl.gz", None), ("out.tsv", "jsonl"), ("out.parquet", "jsonl")],
)
def test_a_name_that_promises_another_format_is_refused(save, tmp_path, name, output_format):
    with pytest.raises(ClickException, match="The formats are parquet and jsonl"):
        save(tmp_path / name, output_format=output_format)
    assert not (tmp_path / name).exists()


def test_json_lines_keep_old_and_far_times_in_any_time_zone(save, tmp_path):
    times = [datetime(1850, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, 999999, UTC)]
    pq.write_table(pa.table({"text": ["a", "b"], "time": times}), tmp_path / "a.parquet")
    save(tmp_path / "v1.NDJSON", source=tmp_path / "a.parquet", **{"spark.sql.session.timeZone": "Europe/Berlin"})
    lines = [line for file in tmp_path.glob("v1.NDJSON/*.json") for line in file.read_text().splitlines()]
    assert [datetime.fromisoformat(json.loads(line)["time"]) for line in lines] == times


def test_a_local_path_on_a_cluster_must_be_one_that_the_executors_see(save, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_disk, "is_local", lambda _: False)
    save(tmp_path / "shared")
    assert pq.read_table(tmp_path / "shared").num_rows == 1

    # What an executor on another machine would find.
    monkeypatch.setattr(shared_disk.tempfile, "NamedTemporaryFile", lambda **_: nullcontext(tmp_path / "absent"))
    for output in (tmp_path / "out", "table:on_the_drivers_disk"):
        with pytest.raises(ClickException, match="executors do not all share"):
            save(output)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "result", [FAILING, "from_json(text, 'a int', map('mode', 'FAILFAST'))", "to_number(text, '9')"], ids=range(3)
)
def test_an_error_of_sparks_repeats_no_data(save, tmp_path, result):
    write(tmp_path, {"in/a.txt": "Anna"})
    with pytest.raises(Exception, match="Anna") as failure:
        save(tmp_path / "out", result)
    assert explain(failure.value).startswith("Spark failed: ") and "Anna" not in explain(failure.value)


def test_an_error_of_sparks_names_its_cause(save, tmp_path):
    pq.write_table(pa.table({"text": ["a"], "time": pa.array([1], pa.timestamp("ns"))}), tmp_path / "a.parquet")
    write(tmp_path, {"b.parquet": "Not what it says."})
    causes = {tmp_path / "a.parquet": "in nanoseconds", tmp_path / "b.parquet": "b.parquet is not a Parquet file"}
    for source, cause in (causes | {"nothing:///a": 'No FileSystem for scheme "nothing"'}).items():
        with pytest.raises(Exception, match=r"\w") as failure:
            save(tmp_path / "out", source=source)
        assert cause in explain(failure.value)
