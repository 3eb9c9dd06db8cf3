"""CSV as people save it: what a strict reading finds in the files, and how Spark is to read the same."""

import csv
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

from click import ClickException
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import StringType, StructField, StructType

from sparkinfer.cli.columns import column, find_column, first_duplicate, format_names
from sparkinfer.cli.input_files import suffix_of

_DELIMITERS = ",;\t|"
_SEPARATOR = "\x1f"
_PADDING = f" \t\r\n{_SEPARATOR}"
_BREAK = r"\r\n?"
_LOOK_AHEAD = 100
_ESCAPED = re.compile(r'"[^"]*""(?:[^"]|"")*"')
"""A field as only a writer that quotes would write it."""
_USUAL_NAMES = ("body", "comment", "content", "description", "message", "review", "sentence", "title", "tweet")
"""A first row may be data, so these are the only cells of it that a message repeats."""

Texts = Callable[[], Iterator[tuple[str, Iterator[str]]]]


def scan_csv(texts: Texts, wanted: str, delimiter: str | None, skip_rows: int, quotes: bool | None) -> "Csv":
    """Without `quotes`, finds out whether a quote encloses a field, or is text as it is in most tab-separated files."""
    reading = partial(Csv, wanted, delimiter, skip_rows)
    if quotes is not None:
        return reading(quotes).scan(texts)
    quoted = reading(True)
    try:
        quoted.scan(texts)
    except ClickException:
        if quoted.delimiter == "\t" and (plain := _if_readable(reading(False), texts)):
            return plain
        raise
    if not quoted.suspect_quote:
        return quoted
    plain = _if_readable(reading(False), texts)
    is_tabular_tsv = quoted.delimiter == "\t" and len(quoted.names) > 1
    if plain and is_tabular_tsv:
        return plain
    if not plain and not is_tabular_tsv:
        return quoted
    raise ClickException(
        f"{quoted.suspect_quote} opens a quote that takes in the lines below it, which look like rows of their own. "
        "Pass --no-quotes if they are, or --quotes if they are one text."
    )


def _if_readable(plain: "Csv", texts: Texts) -> "Csv | None":
    with suppress(ClickException):
        return None if plain.scan(texts).has_escapes else plain
    return None


@dataclass
class Csv:
    wanted: str
    delimiter: str | None
    skip_rows: int
    quotes: bool
    suspect_quote: str | None = None
    """The first line whose quoted field may be several rows."""
    has_escapes: bool = False
    """Whether a reading without quotes has met a field that was plainly quoted."""
    names: list[str] = field(default_factory=list)
    rows: int = 0
    _checksum: int = 0
    _line_end: str = ""
    _is_spaced: bool = False
    """Whether the header has a space after each delimiter, which is then no part of a value either."""
    _above: set[str] = field(default_factory=set)
    """Titles, and the headers under them. Spark cannot skip rows by position, so these go by value."""
    _unused: set[int] = field(default_factory=set)
    """Columns with neither a name nor a value, which a spreadsheet leaves at the edges."""

    def scan(self, texts: Texts) -> "Csv":
        csv.field_size_limit(2**31 - 1)
        for file, lines in texts():
            self._scan_file(file, lines)
        return self

    def _scan_file(self, file: str, lines: Iterator[str]) -> None:
        top = list(islice(lines, self.skip_rows + _LOOK_AHEAD))
        if top and not self._line_end:
            self._line_end = top[0][len(top[0].rstrip("\r\n")) :]
        if declared := re.fullmatch(r"sep=(.)\r?\n?", top[0] if top else ""):  # Excel's hint.
            self.delimiter = self.delimiter or declared[1]
        skip_rows = max(self.skip_rows, bool(declared))
        candidates = f"\t{_DELIMITERS}" if suffix_of(file) == ".tsv" else _DELIMITERS
        self.delimiter = self.delimiter or self._guess(top, candidates)
        if not self.names:
            header = _header(top, self.delimiter, skip_rows)
            self._is_spaced = self.delimiter != "\t" and {name[:1] for name in header[1:]} == {" "}
        records = self._records(file, chain(top, lines))
        above = [cells for _, cells in islice(records, skip_rows)]
        line, header = next(((line, cells) for line, cells in records if not _blank(cells)), (0, []))
        self._take_header(file, header, top)
        if line > 1:
            self._above |= {self._joined(cells) for cells in [*above, header]}
        for line, cells in records:
            if _blank(cells):
                continue
            if len(cells) != len(header):
                raise ClickException(
                    f"Line {line} of {file} has {len(cells)} fields between {self.delimiter!r}, and the "
                    f"header has {len(header)}. Mend the line, quoting any text that holds the delimiter, or "
                    "pass --delimiter or --skip-rows."
                )
            if "\0" in (joined := self._joined(cells)):
                raise ClickException(f"Line {line} of {file} has a zero byte, which Spark misreads. Remove it.")
            if self.quotes and not self.suspect_quote and self._may_be_rows(cells):
                self.suspect_quote = f"Line {line} of {file}"
            self.has_escapes |= not self.quotes and any(map(_ESCAPED.fullmatch, cells))
            self.rows += 1
            self._checksum += zlib.crc32(joined.encode())
            self._unused = {i for i in self._unused if not cells[i]}

    def read(self, load: Callable[..., DataFrame], encoding: str) -> DataFrame:
        """Every column is a string, so that 007 stays 007."""
        schema = StructType([StructField(name, StringType()) for name in self.names])
        # Spark would take the first line's end for every line's. This way a file may have both LF and CRLF.
        options = {} if self._line_end == "\r" else {"lineSep": "\n"}
        options |= {"escape": '"'} if self.quotes else {"escape": "", "quote": ""}
        options["ignoreLeadingWhiteSpace"] = str(self._is_spaced)
        frame = load("csv", schema, encoding=encoding, sep=self.delimiter, multiLine=True, header=True, **options)
        returns = r"\r(?=\n|\z)" if self._line_end == "\r\n" else r"\r\z"
        cells = {name: functions.regexp_replace(column(name), returns, "") for name in self.names}
        frame = frame.withColumns({name: functions.when(cell != "", cell) for name, cell in cells.items()})
        row = self._row()
        return frame.where(row.rlike(f"[^{_PADDING}]") & ~row.isin(sorted(self._above)))

    def confirm(self, frame: DataFrame, source: str) -> None:
        """Two parsers read the files, and must have seen the same rows."""
        crc = functions.crc32(self._row().cast("binary")).cast("decimal(38,0)")
        rows, checksum = frame.agg(functions.count("*"), functions.sum(crc)).collect()[0]
        if (rows, checksum or 0) != (self.rows, self._checksum):
            raise ClickException(
                f"{source} can be read in two ways, which give {self.rows:,} and {rows:,} rows. Remove rows "
                "that repeat the header or the title, or save it again with one kind of line end."
            )

    def unused(self) -> list[str]:
        return [self.names[i] for i in self._unused]

    def _records(self, file: str, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """Each with the line that it starts on."""
        reader = csv.reader(
            lines,
            delimiter=str(self.delimiter),
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self._is_spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ClickException(
                f"The row at line {line} of {file} has a stray or unclosed quote ({error}). Quote the whole "
                "field and double the quotes inside it, or pass --no-quotes or --delimiter."
            ) from None

    def _may_be_rows(self, cells: list[str]) -> bool:
        """Whether a field that was quoted over several lines goes on as rows do. After a comma, prose has a space."""
        spanning = [cell for cell in cells if "\n" in cell or "\r" in cell]
        if self.delimiter == "\t":
            return any("\t" in cell or len(cells) == 1 for cell in spanning)
        separator = f"{re.escape(str(self.delimiter))}(?! )"
        return len(cells) > 1 and any(re.search(separator, cell) for cell in spanning)

    def _guess(self, top: list[str], delimiters: str) -> str:
        """The first delimiter that makes a field of the wanted column, or else the most fields."""

        def score(delimiter: str) -> tuple[bool, int]:
            header = _header(top, delimiter, self.skip_rows)
            return find_column(self.wanted, header) is not None, len(header)

        return max(delimiters, key=score)

    def _take_header(self, file: str, header: list[str], top: list[str]) -> None:
        names = [name.strip() or f"_c{i}" for i, name in enumerate(header)]
        if find_column(self.wanted, names) is None:
            raise ClickException(f"The first row of {file} has no column {self.wanted!r}. {self._advice(top, names)}")
        if twice := first_duplicate(names):
            position = [name.lower() for name in names].index(twice.lower()) + 1
            raise ClickException(f"The header of {file} has the name of its column {position} twice. Rename one.")
        if not self.names:
            self.names, self._unused = names, {i for i, name in enumerate(header) if not name.strip()}
        elif list(map(str.casefold, names)) != list(map(str.casefold, self.names)):
            known = [name for name in names if find_column(name, self.names)]
            others = f" and {len(names) - len(known)} of its own" if len(known) < len(names) else ""
            raise ClickException(
                f"{file} has the columns {format_names(known)}{others}, and the files before it "
                f"{format_names(self.names)}. Run it separately."
            )

    def _advice(self, top: list[str], names: list[str]) -> str:
        for delimiter in _DELIMITERS:
            for above, cells in enumerate(csv.reader(top, delimiter=delimiter)):
                if find_column(self.wanted, cells) is not None and above != self.skip_rows:
                    return f"Row {above + 1} has it: if that is the header, pass --skip-rows {above}."
        if usual := [name for name in _USUAL_NAMES if find_column(name, names)]:
            return f"It has {format_names(usual)}: name the column with --column."
        return "Name the column with --column, add a header if there is none, or pass --skip-rows or --delimiter."

    def _joined(self, cells: Sequence[str]) -> str:
        width = len(self.names)
        padding = [""] * (width - len(cells))
        return re.sub(_BREAK, "\n", _SEPARATOR.join([*cells[:width], *padding]))

    def _row(self) -> Column:
        """`_joined`, in Spark."""
        cells = (functions.coalesce(column(name), functions.lit("")) for name in self.names)
        return functions.regexp_replace(functions.concat_ws(_SEPARATOR, *cells), _BREAK, "\n")


def _blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(_PADDING)


def _header(top: list[str], delimiter: str, skip_rows: int) -> list[str]:
    """By a lenient reading, before the file's habits are known."""
    rows = islice(csv.reader(top, delimiter=delimiter), skip_rows, None)
    return next((cells for cells in rows if "".join(cells).strip(_PADDING + _DELIMITERS)), [])
