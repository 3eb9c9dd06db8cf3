"""Translation, sentence by sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Columns, Encoded, Refusal, has_content
from sparkinfer.tasks.generating import Generating
from sparkinfer.tasks.languages import Route, directions, find_code, iso_code
from sparkinfer.tasks.pieces import Cutter
from sparkinfer.tasks.sentences import LINE_BREAKS, Span, split_sentences


class _Piece(NamedTuple):
    row: int
    span: Span
    ids: list[int]


@dataclass(frozen=True)
class _State:
    texts: Sequence[str]
    pieces: list[_Piece]


class Translation(Generating[_State]):
    name = "translation"

    def __init__(
        self,
        model: Model,
        options: Options,
        source_lang: str | None = None,
        target_lang: str | None = None,
        prefix: str | None = None,
        **generation: Any,
    ) -> None:
        super().__init__(model, options)
        for name, value in (("source_lang", source_lang), ("target_lang", target_lang), ("prefix", prefix)):
            check_value(name, value, str | None)
        self.require_encoder_decoder()
        self.directions = directions(self.card, target_lang, prefix)
        self.set_generation(self.directions.generation, generation)
        self.target = target_lang or self.card.languages.target
        self.joiner = "" if self.target and iso_code(self.target) in ("zh", "ja", "yue") else " "
        sources = list(self.directions.routes)
        if source_lang is None:
            self.signatures = (("text", "language"),) if len(sources) > 1 else (("text",), ("text", "language"))
        elif self.directions.route(source_lang) is None:
            raise OptionError(self._lacks(repr(source_lang)))
        self.source = source_lang or next(iter(sources), "en")
        if "max_new_tokens" not in generation and not options.max_length and self.long_text == "window":
            # A translation is often longer than its source, and must fit the model's limit on output.
            self.window = min(self.window, max(self.settings["max_new_tokens"] * 3 // 4, 64))

    def text_columns(self, columns: Columns) -> Columns:
        return columns[:1]

    def known_good(self, width: int) -> Columns:
        return [["a"], [self.source]][:width]

    def encode(self, columns: Columns) -> Encoded[_State]:
        texts = columns[0]
        languages = columns[1] if len(columns) == 2 else [self.source] * len(texts)
        by_language = self._routes(languages, from_column=len(columns) == 2)
        routes = {row: route for row, name in enumerate(languages) if (route := by_language[name])}
        spans = [
            (row, span) for row in routes for span in split_sentences(texts[row], iso_code(languages[row]) or "en")
        ]
        pieces = self._tokenize(texts, routes, spans)
        if self.long_text == "window":
            pieces = self._split_to_fit(texts, routes, pieces)

        longest, rooms = np.zeros((2, len(texts)), np.int64)
        inputs = []
        for row, _, ids in pieces:
            template = routes[row].template
            rooms[row], longest[row] = self.room(template), max(longest[row], len(ids))
            inputs.append(template.specials[0] + ids[: rooms[row]] + template.specials[1])
        cut = self.cut_rows(longest, rooms) | (longest > rooms)
        owners = np.array([piece.row for piece in pieces], np.int64)
        return Encoded(Sequences.of(inputs), owners, cut, _State(texts, pieces))

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        texts = encoded.state.texts
        parts: list[list[str]] = [[] for _ in texts]
        done = [0] * len(texts)
        for (row, (start, end), _), text in zip(
            encoded.state.pieces, self.generated_texts(encoded, outputs), strict=True
        ):
            parts[row] += [_gap(texts[row][done[row] : start], self.joiner if done[row] else ""), text]
            done[row] = end
        return pa.array(
            ["".join(p) + _gap(text[end:], "") if p else text for p, text, end in zip(parts, texts, done, strict=True)],
            pa.string(),
        )

    def _routes(self, languages: Sequence[str], from_column: bool) -> dict[str, Route | None]:
        """None for the rows that are in the target language already, which stay as they are."""
        routes: dict[str, Route | None] = {}
        for language in set(languages):
            if from_column and self._is_target(language):
                routes[language] = None
            elif route := self.directions.route(language):
                routes[language] = route
        if lacking := {row: name for row, name in enumerate(languages) if name not in routes}:
            # What is no language code may be the user's text, in the wrong column.
            unnamed = "a value that is no language code"
            raise Refusal({row: self._lacks(repr(x) if iso_code(x) else unnamed) for row, x in lacking.items()})
        return routes

    def _is_target(self, language: str) -> bool:
        if self.target is None:
            return False
        codes = list(self.directions.routes)
        if find_code(self.target, codes) is None:
            codes.append(self.target)
        return find_code(language, codes) == find_code(self.target, codes)

    def _lacks(self, source: str) -> str:
        sources = ", ".join(sorted(self.directions.routes)) or "named by ISO codes such as 'en'"
        return f"This model does not translate from {source}. Its sources for this target are {sources}."

    def _tokenize(self, texts: Sequence[str], routes: dict[int, Route], spans: list[tuple[int, Span]]) -> list[_Piece]:
        # Given only an invisible character, a model invents a sentence.
        spans = [(row, span) for row, span in spans if has_content(texts[row], *span)]
        sources = [routes[row].prefix + texts[row][start:end] for row, (start, end) in spans]
        tokens = self.model.tokenizer.encode(sources).tolist()
        return [_Piece(row, span, ids) for (row, span), ids in zip(spans, tokens, strict=True)]

    def _split_to_fit(self, texts: Sequence[str], routes: dict[int, Route], pieces: list[_Piece]) -> list[_Piece]:
        fitting = []
        for piece in pieces:
            route = routes[piece.row]
            if len(piece.ids) <= (room := self.room(route.template)):
                fitting.append(piece)
            else:
                spans = Cutter(self.model.tokenizer, texts[piece.row], room, route.prefix).split([piece.span])
                fitting += self._tokenize(texts, routes, [(piece.row, span) for span in spans])
        return fitting


def _gap(space: str, otherwise: str) -> str:
    """White space that holds a line break is kept as it is."""
    return space if any(character in LINE_BREAKS for character in space) else otherwise
