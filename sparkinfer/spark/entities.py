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
    spans = functions.transform(
        entities, lambda e: functions.struct(*(e[f].alias(f) for f in ("start", "end", "entity_group")))
    )

    def state(source: Column, done: Column, at: Column) -> Column:
        # The text rides along, since a lambda may not refer to the result of a Python UDF.
        return functions.struct(source.alias("text"), done.alias("done"), at.alias("at"))

    def mask(so_far: Column, span: Column) -> Column:
        kept = so_far["text"].substr(so_far["at"] + 1, span["start"] - so_far["at"])
        done = functions.concat(so_far["done"], kept, functions.format_string("[%s]", span["entity_group"]))
        return state(so_far["text"], done, functions.greatest(so_far["at"], span["end"].cast("int")))

    def finish(so_far: Column) -> Column:
        return functions.concat(
            so_far["done"], so_far["text"].substr(so_far["at"] + 1, functions.length(so_far["text"]))
        )

    return functions.aggregate(
        functions.array_sort(spans), state(text, functions.lit(""), functions.lit(0)), mask, finish
    )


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
