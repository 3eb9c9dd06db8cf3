import gzip
import json
from decimal import Decimal

import pytest
from click import ClickException

from sparkinfer.cli.reading import InputFlags, open_input
from sparkinfer.cli.spark_session import session
from tests.files import write

CLEAN = 'id,text\n007,"Zürich, ""the"" city\nat night"\n#2,5" disk; C:\\\n3,\n'
ROWS = [("007", 'Zürich, "the" city\nat night'), ("#2", '5" disk; C:\\'), ("3", None)]


@pytest.fixture
def read(spark, tmp_path):
    def run(files, source=None, **flags):
        write(tmp_path, files)
        defaults = {"column": "text", "format": None, "encoding": "utf-8", "delimiter": None, "skip_rows": 0}
        given = InputFlags(str(tmp_path / (next(iter(files)) if source is None else source)), **defaults | flags)
        with session(None, {}, tables=False):
            opened = open_input(spark, given)
            rows = opened.frame.collect()
        assert opened.rows == len(rows)
        return rows

    return run


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (
            '\ufeff"ID";Text;\r\n\r\n007;"Zürich, ""the"" city\r\nat night";\r\n;;\r\n#2;"5"" disk; C:\\";\n3;;',
            {},
        ),
        (CLEAN.replace("\n3,\n", "\r\n\r\n3,\r\n").replace("\n#", "\r\n#"), {}),
        (CLEAN.replace("\n", "\r\n", 1), {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (f"\ufeffSales\n\nby city,in May,2024\n{CLEAN}".replace("\n", "\r\n"), {"skip_rows": 3}),
        (f"sep=,\n{CLEAN}", {}),
        (CLEAN.replace("id,", "id, ").replace("007,", "007, ").replace("#2,", "#2, "), {}),
    ],
    ids=["spreadsheet", "LF then CRLF", "CRLF then LF", "cp1252", "utf-16", "titles", "sep=", "spaces"],
)
def test_a_csv_as_people_save_it_gives_the_clean_rows(read, content, flags):
    assert list(map(tuple, read({"a [1].csv": content}, **flags))) == ROWS


def test_a_compressed_file_is_checked_and_read(read):
    assert list(map(tuple, read({"a.csv.gz": gzip.compress(CLEAN.encode())}))) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2 has the bytes FC.*--encoding"),
        ("a.txt", "Good.".encode("utf-16-le"), "zero bytes.*--encoding"),
        ("a.csv", f"Sales\n\n{CLEAN}", "no column 'text'.*--skip-rows 2"),
        ("a.csv", 'id,text\n1,"open\n2,swallowed\n', "line 2 .* unclosed quote"),
        ("a.csv", "id,text\n1,one, two\n", "Line 2 .* 3 fields"),
        ("a.csv", "text\na\0b\n", "Line 2 .* zero byte"),
        ("a.csv", "text,Text\na,b\n", "column 1 twice"),
        ("a.csv", "\nid,text\nid,text\n1,a\n", "read in two ways"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}{"text": "c"}\n', "Line 2 .* not one JSON object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "key is repeated"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "surrogates"),
        ("a.jsonl", '{"body": "a"}\n', "it has 'body'.*--column"),
        ("a.jsonl", '{"text": 1}\n', "is bigint, not text"),
        ("a.jsonl", '{"text": "a", "n": [0.12345678901234567890123, "a"]}', "every digit of the numbers in 'n'"),
        ("a.jsonl", '{"text": "a", "n": 1e400}', "every digit"),
        ("a.json", '[\n{"text": "a"}]', "JSON array"),
        ("a.csv", "id,body\n1,a\n", "It has 'body'.*--column"),
        ("a.csv", 'id,text\n1,"Tall\n2,b\n3,at 6"\n', "Line 2 .* --no-quotes"),
        ("a.tsv", 'text\n"Tall\nb\nat 6"\n', "Line 2 .* --no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"Tall\nragged\n3\tat 6"\n', "Line 2 .* --no-quotes"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"" c"\n2\t"Great" film\n', "line 3 .* --no-quotes"),
        ("a.xlsx", "PK", "Save the sheet as CSV"),
        ("a.orc", "ORC", "--format"),
        ("10:30.csv", CLEAN, "colon in its name"),
        ("_a.csv", CLEAN, "has no data"),
    ],
    ids=range(25),
)
def test_what_would_be_garbled_or_dropped_is_refused(read, name, content, message):
    with pytest.raises(ClickException, match=message):
        read({name: content})


def test_files_whose_columns_are_in_another_order_are_refused(read):
    with pytest.raises(ClickException, match=r"b\.csv has the columns 'text', 'id'"):
        read({"a.csv": CLEAN, "b.csv": "text,id\na,1\n"}, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_keeps_its_keys_order_and_values(read, encoding):
    rows = [
        {"text": "é", "z.z": "007", "big": 2**64, "a": {"y": [1.5], "x": True}, "none": None, "empty": {}},
        {"text": None, "z.z": "", "big": 1, "a": None, "none": None, "empty": None},
    ]
    content = "\ufeff" * (encoding == "utf-8") + "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in rows)
    found = read({"a.jsonl": content.encode(encoding)}, encoding=encoding)
    assert [list(row.asDict(recursive=True).items()) for row in found] == [list(row.items()) for row in rows]


def test_subfolders_are_read(read):
    assert sorted(read({"a.txt": "one\n\n", "more/b.txt": "two"}, "")) == [("",), ("one",), ("two",)]


def test_a_partition_folder_gives_a_column_as_it_is_spelt(read):
    assert read({"id=007/a.txt": "one"}, "")[0].asDict() == {"text": "one", "id": "007"}


@pytest.mark.parametrize(
    ("name", "texts", "flags"),
    [
        ("a.tsv", ['"Tall, he said', "between", 'at 6"'], {}),
        ("a.tsv", ['"Great" film', '"open', "C:\\", 'a \\" b', '""'], {}),
        ("a.csv", ['"Tall', "between", 'at 6"'], {"quotes": False}),
    ],
)
def test_quotes_that_are_text_swallow_no_rows(read, name, texts, flags):
    between = "\t" if name == "a.tsv" else ","
    content = "".join(f"{key}{between}{text}\n" for key, text in [("id", "text"), *enumerate(texts)])
    assert [row.text for row in read({name: content}, **flags)] == texts


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b""\tc"\n', ["two\nlines", 'a "b"\tc']),
        ("a.tsv", "text\nOne, two\n", ["One, two"]),
        ("a.csv", 'id,text\n1,"Dear Bob\nthanks, Al"\n', ["Dear Bob\nthanks, Al"]),
        ("a.csv", 'id,text\n1,"Pay\n1,000"\n2,"a,b"\n', ["Pay\n1,000", "a,b"]),
    ],
    ids=range(4),
)
def test_a_field_that_was_quoted_stays_one(read, name, content, texts):
    assert [row.text for row in read({name: content})] == texts


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "1,Anna Secret\n2,b\n"},
        {"a.csv": CLEAN, "b.csv": "Secret,text\n"},
        {"a.csv": "Secret,text,secret\n"},
        {"a.jsonl": '{"text": {"Secret": 1}}'},
        {"a.jsonl": '{"text": "a", "to": {"Secret": 1, "secret": 2}}'},
        {"a.jsonl": '{"text": Secret}'},
    ],
    ids=range(6),
)
def test_a_refusal_repeats_no_data(read, files):
    with pytest.raises(ClickException) as refusal:
        read(files, "")
    assert "secret" not in refusal.value.message.lower()


def test_json_numbers_keep_every_digit(read):
    columns = {
        "money": ["12345678901234567.89", "1.5"],
        "mixed": ["9007199254740993", "0.5"],
        "tiny": ["1e-300", "0.1"],
        "long": ["-9223372036854775808", "1"],
        "huge": ["1" * 45, "1"],
    }
    lines = (", ".join(f'"{name}": {values[i]}' for name, values in columns.items()) for i in range(2))
    rows = read({"a.jsonl": "".join(f'{{"text": "a", {line}}}\n' for line in lines)})
    for name, values in columns.items():
        assert [Decimal(str(row[name])) for row in rows] == list(map(Decimal, values))


@pytest.mark.parametrize("source", ["", "*"])
def test_data_files_that_spark_passes_over_are_named(read, source, tmp_path, capsys):
    hidden = ["_2024.csv", ".2023.csv", "more/_old/y.csv"]
    others = {"_SUCCESS": "", "_empty.csv": "", "._x.csv": "a", ".x.csv.swp": "a", "more/_temporary/0/a.csv": "a"}
    assert len(read(dict.fromkeys(["x.csv", *hidden], "text\na\n") | others, source)) == 1
    assert f"Left out: {', '.join(sorted(str(tmp_path / name) for name in hidden))}. " in capsys.readouterr().err


def test_what_is_passed_over_behind_a_link_is_named_too(read, tmp_path, capsys):
    write(tmp_path, {"in/a.txt": "a", "elsewhere/b.txt": "b", "elsewhere/_c.txt": "c"})
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/_circle").symlink_to(tmp_path / "in")
    assert sorted(read({}, "in")) == [("a",), ("b",)]
    assert f"Left out: {tmp_path}/in/more/_c.txt. " in capsys.readouterr().err


@pytest.mark.parametrize("source", ["", "sales", "sales/year=2024", "sales/*/*.txt"])
def test_the_files_of_a_delta_table_are_refused_from_above_and_below(read, source):
    with pytest.raises(ClickException, match="sales is a Delta table"):
        read({"sales/_delta_log/0.json": "{}", "sales/year=2024/a.txt": "old"}, source)
