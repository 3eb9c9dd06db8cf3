"""What to do with entities once they are found: mask them, and look at them."""

import html
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import ArrayType, StringType, StructType

from sparkinfer.errors import OptionError


def redact(text: Column | str, entities: Column | str, labels: Sequence[str] | str | None = None) -> Column:
    """The text with each entity replaced by its label in brackets. Null where the entities are null.

    Args:
        text: The column that the entities were found in.
        entities: The result of `ner_udf`.
        labels: The entity groups to mask. The default is all.
    """
    text, entities = (functions.col(c) if isinstance(c, str) else c for c in (text, entities))
    if labels is not None:
        wanted = [labels] if isinstance(labels, str) else list(labels)
        entities = functions.filter(entities, lambda entity: entity["entity_group"].isin(wanted))
    starts = functions.transform(
        entities, lambda e: functions.struct(e["start"].alias("start"), e["entity_group"].alias("label"))
    )
    # Starts and ends are sorted apart, so that no gap between them lies within an entity, even where some overlap.
    row = functions.struct(
        functions.split(text, "").alias("characters"),
        functions.array_sort(starts).alias("starts"),
        functions.concat(functions.array(functions.lit(0)), functions.array_sort(entities["end"])).alias("ends"),
    )
    # Within a lambda, each part of the row is computed once, and a character is found without a scan.
    return functions.transform(functions.array(row), _masked)[0]


def _masked(row: Column) -> Column:
    def gap_and_label(begin: Column, i: Column) -> Column:
        following = functions.get(row["starts"], i)
        end = functions.coalesce(following["start"], functions.size(row["characters"]))
        gap = functions.transform(functions.sequence(begin, end - 1), lambda at: functions.get(row["characters"], at))
        label = functions.concat(functions.lit("["), following["label"], functions.lit("]"))
        return functions.concat_ws("", functions.when(begin < end, gap), label)

    pieces = functions.transform(row["ends"], gap_and_label)
    return functions.when(row["characters"].isNotNull(), functions.array_join(pieces, ""))


@dataclass(frozen=True, repr=False)
class Highlighted:
    """Shows as HTML in a notebook, and as text with brackets elsewhere."""

    rows: list[tuple[str | None, list[Any] | None]]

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
    for i in sorted(range(1, len(quoted)), key=lambda i: texts[i - 1].lower() != "text"):
        if all((row[i] or "")[e.start : e.end] == e.word for row in rows for e in row[0] or []):
            return Highlighted([(row[i], row[0]) for row in rows])
    raise OptionError(f"None of the columns {texts} is the text that the entities were found in. Select it too.")


def _holds_entities(kind: object) -> bool:
    return (
        isinstance(kind, ArrayType)
        and isinstance(kind.elementType, StructType)
        and "entity_group" in kind.elementType.names
    )


def _parts(text: str | None, entities: list[Any] | None) -> Iterator[tuple[str, str | None]]:
    at = 0
    for entity in sorted(entities or [], key=lambda entity: entity.start):
        yield (text or "")[at : entity.start], None
        yield entity.word, entity.entity_group
        at = entity.end
    yield "null" if text is None else text[at:], None


def _mark(part: str, label: str | None) -> str:
    if label is None:
        return html.escape(part)
    colour = f"hsl({zlib.crc32(label.encode()) % 360},80%,85%)"
    return (
        f'<mark style="background:{colour};color:#111;padding:.15em .3em;border-radius:.3em">{html.escape(part)}'
        f'<b style="font-size:.7em;margin:0 .3em">{html.escape(label)}</b></mark>'
    )
