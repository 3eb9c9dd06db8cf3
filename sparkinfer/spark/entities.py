"""What to do with entities once they are found: mask them, and look at them."""

import codecs
import html
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, Row, functions
from pyspark.sql.types import ArrayType, StringType, StructType

from sparkinfer.errors import OptionError
from sparkinfer.spark.model_udf import job_of
from sparkinfer.spark.udf import call_of
from sparkinfer.tasks.entity_labels import POSITIONS, parse_labels, refuse_unknown, with_synonyms
from sparkinfer.tasks.ner import Ner

_ENTITY = "struct<word string, entity_group string, start int, end int, truncated boolean>"
_REPORT = f"result array<{_ENTITY}>, error string, truncated boolean"


def redact(text: Column | str, entities: Column | str, labels: Sequence[str] | str | None = None) -> Column:
    """The text with each entity replaced by its label in brackets.

    Null where a name might otherwise stay: the row failed or was truncated, or the entities are another text's.

    Args:
        text: The column that the entities were found in.
        entities: The result of `ner_udf`, under any `on_error`.
        labels: The entity groups to mask, in any case. The default is all.
    """
    text, entities = (functions.col(c) if isinstance(c, str) else c for c in (text, entities))
    wanted = None if labels is None else parse_labels(labels)
    if call := call_of(entities):
        task = job_of(call.udf).task()
        if job_of(call.udf).array_depth:
            raise OptionError("redact takes one text's entities. For an array of texts, use each(redaction_udf(...)).")
        if not isinstance(task, Ner):
            raise OptionError(f"redact takes the result of ner_udf, not that of {task.name}_udf.")
        refuse_unknown(wanted or [], task.groups[~task.ignored])
        text = functions.when(text == call.columns[0], text)
    elif wanted:
        wanted = with_synonyms(wanted)
    kind, as_json = functions.typeof(entities), functions.to_json(entities)
    # A column's type is unknown until it meets its DataFrame. Through JSON, one expression reads every form.
    as_result = functions.concat(functions.lit('{"result":'), as_json, functions.lit("}"))
    report = functions.when(kind.startswith("array"), as_result).otherwise(as_json)
    row = functions.struct(
        functions.encode(text, "UTF-32").alias("characters"),
        functions.from_json(report, _REPORT).alias("report"),
        kind.contains("truncated:boolean>>").alias("may_be_cut"),
    )
    return _let(row, lambda row: functions.when(_is_complete(row), _masked(row, wanted))).alias("redacted")


def _let(value: Column, use: Callable[[Column], Column]) -> Column:
    """Spark would compute `value` again wherever it is used, but a lambda's argument only once."""
    return functions.transform(functions.array(value), use)[0]


def _is_complete(row: Column) -> Column:
    """Whether the entities were found in this text, and in all of it."""
    report, characters = row["report"], row["characters"]

    def is_in_text(entity: Column) -> Column:
        start, end, word = entity["start"], entity["end"], entity["word"]
        fits = (start >= 0) & (start < end) & (end <= _length(characters)) & entity["entity_group"].isNotNull()
        # Words may have been left out of a stored column, since they are what is to be hidden.
        same = word.isNull() | (word == "") | (word == _between(characters, start, end))
        return functions.when(fits, same).otherwise(False)

    # With no entity to tell, any row of a UDF that truncates may have been cut.
    first = functions.get(report["result"], 0)
    is_cut = functions.coalesce(report["truncated"], first["truncated"], row["may_be_cut"])
    return characters.isNotNull() & report["error"].isNull() & ~is_cut & functions.forall(report["result"], is_in_text)


def _masked(row: Column, wanted: list[str] | None) -> Column:
    characters, entities = row["characters"], row["report"]["result"]
    if wanted:
        entities = functions.filter(
            entities, lambda e: functions.regexp_replace(functions.upper(e["entity_group"]), POSITIONS, "").isin(wanted)
        )
    starts = functions.transform(
        entities, lambda e: functions.struct(e["start"].alias("start"), e["entity_group"].alias("label"))
    )
    # Starts and ends are sorted apart, so that no gap between them lies within an entity, even where some overlap.
    ends = functions.concat(functions.array(functions.lit(0)), functions.array_sort(entities["end"]))

    def join_gaps_and_labels(starts: Column) -> Column:
        def gap_and_label(begin: Column, i: Column) -> Column:
            following = functions.get(starts, i)
            gap = _between(characters, begin, functions.coalesce(following["start"], _length(characters)))
            label = functions.concat(functions.lit("["), following["label"], functions.lit("]"))
            return functions.concat_ws("", gap, label)

        return functions.array_join(functions.transform(ends, gap_and_label), "")

    return _let(functions.array_sort(starts), join_gaps_and_labels)


def _length(characters: Column) -> Column:
    return (functions.length(characters) / 4).cast("int")


def _between(characters: Column, start: Column, end: Column) -> Column:
    """A string's `substr` scans from its start for each piece. In UTF-32, every character has four bytes."""
    piece = characters.substr(start * 4 + 1, (end - start) * 4)
    # Decoding drops one byte-order mark, which must not be the text's own.
    return functions.decode(functions.concat(functions.lit(bytearray(codecs.BOM_UTF32_BE)), piece), "UTF-32")


class _Row(NamedTuple):
    text: str | None
    entities: list[Any]
    note: str
    """Why entities may be missing."""


@dataclass(frozen=True, repr=False)
class Highlighted:
    """Shows as HTML in a notebook, and as text with brackets elsewhere."""

    rows: list[_Row]

    def __repr__(self) -> str:
        return "\n".join(
            "".join(f"[{part}]({label})" if label else part for part, label in _parts(*row)) for row in self.rows
        )

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap;line-height:2;padding:.3em 0;border-bottom:1px solid #8884"
        return "".join(
            f'<div dir="auto" style="{style}">{"".join(_mark(*part) for part in _parts(*row))}</div>'
            for row in self.rows
        )


def show_entities(df: DataFrame, text: str | None = None, entities: str | None = None, n: int = 20) -> Highlighted:
    """The first `n` rows with their entities highlighted. End a notebook's cell with it, or print it.

    Args:
        df: Rows with a text and the result of `ner_udf` on it.
        text: The text's column. The default is the one that the entities' words were cut from.
        entities: The entities' column, which is needed only if there are several.
        n: How many rows.
    """
    found = [entities] if entities else [field.name for field in df.schema if _holds_entities(field.dataType)]
    texts = [text] if text else [field.name for field in df.schema if isinstance(field.dataType, StringType)]
    if len(found) != 1:
        raise OptionError(f"Found {len(found)} columns of entities among {df.columns}. Name one with entities=.")
    quoted = [name if name in (text, entities) else "`{}`".format(name.replace("`", "``")) for name in found + texts]
    rows = df.select(*quoted).take(n)
    results = [_entities_and_note(row[0]) for row in rows]
    for i in sorted(range(1, len(quoted)), key=lambda i: texts[i - 1].lower() != "text"):
        shown = [_Row(row[i], *result) for row, result in zip(rows, results, strict=True)]
        if all((row.text or "")[e.start : e.end] == e.word for row in shown for e in row.entities):
            return Highlighted(shown)
    raise OptionError(f"None of the columns {texts} is the text that the entities were found in. Select it too.")


def _entities_and_note(value: Any) -> tuple[list[Any], str]:
    report = value.asDict() if isinstance(value, Row) else {"result": value}
    entities = report["result"]
    # MLflow's `spark_udf` gives a row that failed one entity of nulls.
    if entities is None or report.get("error") or any(entity.start is None for entity in entities):
        return [], " (no result)"
    is_cut = report.get("truncated") or any(getattr(entity, "truncated", False) for entity in entities)
    return entities, " (truncated)" if is_cut else ""


def _holds_entities(kind: object) -> bool:
    if isinstance(kind, StructType) and "result" in kind.names:
        kind = kind["result"].dataType
    return (
        isinstance(kind, ArrayType)
        and isinstance(kind.elementType, StructType)
        and "entity_group" in kind.elementType.names
    )


def _parts(text: str | None, entities: list[Any], note: str) -> Iterator[tuple[str, str | None]]:
    at = 0
    for entity in sorted(entities, key=lambda entity: entity.start):
        yield (text or "")[at : entity.start], None
        yield entity.word, entity.entity_group
        at = entity.end
    yield "null" if text is None else text[at:] + note, None


def _mark(part: str, label: str | None) -> str:
    if label is None:
        return html.escape(part)
    colour = f"hsl({zlib.crc32(label.encode()) % 360},80%,85%)"
    return (
        f'<mark style="background:{colour};color:#111;padding:.15em .3em;border-radius:.3em">{html.escape(part)}'
        f'<b style="font-size:.7em;margin:0 .3em">{html.escape(label)}</b></mark>'
    )
