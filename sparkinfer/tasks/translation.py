"""Translation, sentence by sentence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.models.tokenizer import UNKNOWN_CHARACTER
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.base import Columns, Encoded, Refusal
from sparkinfer.tasks.languages import Route, directions, find_code, iso_code
from sparkinfer.tasks.line_wraps import Span
from sparkinfer.tasks.rich_text.keep import Keep, UserTerms
from sparkinfer.tasks.rich_text.marked_sentence import Sentence
from sparkinfer.tasks.rich_text.marks import has_letter
from sparkinfer.tasks.rich_text.sentence_translation import Result, translate
from sparkinfer.tasks.rich_text.turns import Translated, Turns
from sparkinfer.tasks.rich_text.vocabulary import Vocabulary
from sparkinfer.tasks.text_output import TextOutputTask

if TYPE_CHECKING:
    from sparkinfer.tasks.rich_text.document import Document

_is_plain_space = re.compile("[ \u3000\u200b]*").fullmatch


@dataclass
class _PendingSentence:
    """A sentence on its way through the model."""

    row: int
    span: Span
    route: Route
    turns: Turns[Result]
    asked: list[list[int]] = field(default_factory=list)
    """The tokens of the texts that it waits for."""
    result: Result | None = None


@dataclass(frozen=True)
class _State:
    texts: Sequence[str]
    pieces: list[_PendingSentence]


class Translation(TextOutputTask[_State]):
    name = "translation"

    def __init__(
        self,
        model: Model,
        options: Options,
        source_lang: str | None = None,
        target_lang: str | None = None,
        prefix: str | None = None,
        keep: Keep | None = None,
        **generation: Any,
    ) -> None:
        super().__init__(model, options)
        for name, value in (("source_lang", source_lang), ("target_lang", target_lang), ("prefix", prefix)):
            check_value(name, value, str | None)
        self.require_encoder_decoder()
        self.terms = UserTerms(() if keep is None else keep)
        self.vocabulary = Vocabulary(model.tokenizer, self.spec.tokenizer)
        self.directions = directions(self.spec, target_lang, prefix)
        self.set_generation(self.directions.generation, generation)
        self.target = target_lang or self.spec.languages.target
        self.joiner = "" if self.target and iso_code(self.target) in ("zh", "ja", "yue") else " "
        sources = list(self.directions.routes)
        if source_lang is None:
            self.signatures = (("text", "language"),) if len(sources) > 1 else (("text",), ("text", "language"))
        elif self.directions.route(source_lang) is None:
            raise OptionError(self._unsupported_source(repr(source_lang)))
        self.source = source_lang or next(iter(sources), "en")
        if "max_new_tokens" not in generation and not options.max_length and self.long_text == "window":
            # A translation is often longer than its source, and must fit the model's limit on output.
            self.window = min(self.window, max(self.settings["max_new_tokens"] * 3 // 4, 64))

    def refuse_mistakes(self) -> None:
        super().refuse_mistakes()
        forced = self.settings.get("forced_bos_token_id")
        first_tokens = {forced, self.settings.get("decoder_start_token_id")}
        languages = self.spec.languages
        if languages.source_specials and first_tokens.isdisjoint(languages.token_ids.values()):
            raise OptionError("This model takes its target from a language token, not from prefix. Pass target_lang.")
        if self.directions.generation.get("forced_bos_token_id") not in (None, forced):
            raise OptionError(f"forced_bos_token_id names another language than {self.target!r}. Leave it out.")

    def text_columns(self, columns: Columns) -> Columns:
        return columns[:1]

    def known_good(self, width: int) -> Columns:
        return [["Good day"], [self.source]][:width]

    def encode(self, columns: Columns) -> Encoded[_State]:
        # Its parsers would add a tenth of a second to the start of every other task's workers.
        from sparkinfer.tasks.rich_text.document import Document

        texts = columns[0]
        languages = columns[1] if len(columns) == 2 else [self.source] * len(texts)
        by_language = self._routes(languages, from_column=len(columns) == 2)
        routes = {row: route for row, name in enumerate(languages) if (route := by_language[name])}
        documents = {row: Document(texts[row], self.vocabulary, self.terms) for row in routes if has_letter(texts[row])}
        sentences = [
            (row, *found)
            for row, document in documents.items()
            for found in document.sentences(iso_code(languages[row]) or "en")
        ]
        pieces = sorted(self._begin(sentences, documents, routes), key=lambda piece: (piece.row, piece.span))
        longest, rooms = np.zeros((2, len(texts)), np.int64)
        for piece in pieces:
            rooms[piece.row] = self.room(piece.route.template)
            longest[piece.row] = max(longest[piece.row], len(piece.asked[0]))
        cut = self.cut_rows(longest, rooms)
        cut[[row for row, document in documents.items() if document.has_unknown_script]] = True
        return self._encoded(_State(texts, pieces), cut)

    def follow_up(self, encoded: Encoded[_State], outputs: Array) -> Encoded[_State] | None:
        texts = self.texts_of(outputs, marks_unknown=self.unknown_id is not None)
        answers = zip(texts, self.reached_limit(outputs).tolist(), strict=True)
        unfinished = []
        for piece in (piece for piece in encoded.state.pieces if piece.asked):
            room = self.room(piece.route.template)
            sent = [
                Translated(text, is_cut or len(ids) > room or UNKNOWN_CHARACTER in text or not text)
                for ids, (text, is_cut) in zip(piece.asked, islice(answers, len(piece.asked)), strict=True)
            ]
            try:
                unfinished.append((piece, piece.turns.send(sent)))
            except StopIteration as finished:
                piece.asked, piece.result = [], finished.value
        if not unfinished:
            return None
        self._tokenize_requests(unfinished)
        return self._encoded(encoded.state, encoded.cut)

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        texts = encoded.state.texts
        parts: list[list[str]] = [[] for _ in texts]
        done = [0] * len(texts)
        for piece in encoded.state.pieces:
            row, (start, end), result = piece.row, piece.span, piece.result
            assert result
            gap = texts[row][done[row] : start]
            is_indent = not done[row] and gap.startswith("  ")
            if not is_indent:
                gap = _gap(gap, self.joiner if done[row] else "")
            parts[row] += [gap, result.text]
            done[row] = end
            encoded.cut[row] |= result.is_cut
            encoded.fallbacks += result.fell_back
        translations = [
            "".join(row_parts) + _gap(text[end:], "") if row_parts else text
            for row_parts, text, end in zip(parts, texts, done, strict=True)
        ]
        return pa.array(translations, pa.string())

    def _begin(
        self, sentences: list[tuple[int, Span, Sentence]], documents: dict[int, "Document"], routes: dict[int, Route]
    ) -> list[_PendingSentence]:
        """The first turn of each sentence. Under long_text="window", one that is too long is split until it fits."""
        pieces = [_PendingSentence(row, s.span, routes[row], translate(s, self.vocabulary)) for row, _, s in sentences]
        self._tokenize_requests([(piece, next(piece.turns)) for piece in pieces])
        fitting, shorter = [], []
        for piece, (row, (start, end), _) in zip(pieces, sentences, strict=True):
            size, room = len(piece.asked[0]), self.room(piece.route.template)
            if size <= room or end - start == 1 or self.long_text != "window":
                fitting.append(piece)
            else:
                shorter += [(row, *found) for found in documents[row].split((start, end), size // room + 1)]
        return fitting + self._begin(shorter, documents, routes) if shorter else fitting

    def _tokenize_requests(self, requests: list[tuple[_PendingSentence, list[str]]]) -> None:
        sources = [piece.route.prefix + text for piece, texts in requests for text in texts]
        tokens = iter(self.model.tokenizer.encode(sources).tolist())
        for piece, texts in requests:
            piece.asked = list(islice(tokens, len(texts)))

    def _encoded(self, state: _State, cut: Array) -> Encoded[_State]:
        inputs, owners = [], []
        for piece in state.pieces:
            template = piece.route.template
            for ids in piece.asked:
                inputs.append(template.specials[0] + ids[: self.room(template)] + template.specials[1])
                owners.append(piece.row)
        return Encoded(Sequences.of(inputs), np.array(owners, np.int64), cut, state)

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
            raise Refusal(
                {row: self._unsupported_source(repr(x) if iso_code(x) else unnamed) for row, x in lacking.items()}
            )
        return routes

    def _is_target(self, language: str) -> bool:
        if self.target is None:
            return False
        codes = list(self.directions.routes)
        if find_code(self.target, codes) is None:
            codes.append(self.target)
        return find_code(language, codes) == find_code(self.target, codes)

    def _unsupported_source(self, source: str) -> str:
        sources = ", ".join(sorted(self.directions.routes)) or "named by ISO codes such as 'en'"
        return f"This model does not translate from {source}. Its sources for this target are {sources}."


def _gap(between: str, otherwise: str) -> str:
    """What lies between sentences is kept as it is, unless it is just the space that parts them."""
    return otherwise if len(between) < 3 and _is_plain_space(between) else between
