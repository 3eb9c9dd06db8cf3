import gzip
import json

import pytest
from click import ClickException

from sparkinfer.cli.reading import Input, open_input
from sparkinfer.cli.starting import session

CLEAN = 'id,text\n007,"Zürich, ""the"" city\nat night"\n#2,5" disk; C:\\\n3,\n'
ROWS = [("007", 'Zürich, "the" city\nat night'), ("#2", '5" disk; C:\\'), ("3", None)]


@pytest.fixture
def read(spark, tmp_path):
    def run(files, source=None, **flags):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        defaults = {"column": "text", "format": None, "encoding": "utf-8", "delimiter": None, "skip_rows": 0}
        given = Input(str(tmp_path / (next(iter(files)) if source is None else source)), **defaults | flags)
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
    ],
    ids=["spreadsheet", "LF then CRLF", "CRLF then LF", "cp1252", "utf-16", "titles"],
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
        ("a.csv", f"Sales\n\n{CLEAN}", "header has 'Sales'.*--skip-rows 2"),
        ("a.csv", 'id,text\n1,"open\n2,swallowed\n', "line 2 .* unclosed quote"),
        ("a.csv", "id,text\n1,one, two\n", "Line 2 .* 3 fields"),
        ("a.csv", "text\na\0b\n", "Line 2 .* zero byte"),
        ("a.csv", "text,Text\na,b\n", "'Text' twice"),
        ("a.csv", "\nid,text\nid,text\n1,a\n", "read in two ways"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}{"text": "c"}\n', "Line 2 .* not one JSON object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "key is repeated"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "surrogates"),
        ("a.jsonl", '{"body": "a"}\n', "it has 'body'.*--column"),
        ("a.jsonl", '{"text": 1}\n', "is bigint, not text"),
        ("a.xlsx", "PK", "--format"),
        ("_a.csv", CLEAN, "has no data"),
    ],
    ids=range(15),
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
