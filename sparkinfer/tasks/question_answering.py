"""Extractive question answering, as the pipeline of transformers 4.57 does it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from sparkinfer.models.outputs import Output
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_positive, check_value
from sparkinfer.sequences import Array, ranges
from sparkinfer.tasks.accents import NormalizedTexts
from sparkinfer.tasks.base import Columns, Encoded, Task, softmax
from sparkinfer.tasks.windows import Windows, assemble, first_windows
from sparkinfer.tasks.words import Words, find_words

_WINDOW, _OVERLAP = 384, 128
_CANDIDATES = 12
"""Spans taken from each window. Those that come to the same words add up their scores."""


@dataclass(frozen=True)
class _State:
    contexts: NormalizedTexts
    words: Words
    windows: Windows
    firsts: Array
    """The output of each window's first context token."""


class QuestionAnswering(Task[_State]):
    name = "question_answering"
    output = Output.SPAN_LOGITS
    signatures = (("question", "context"),)
    result_type = pa.struct(
        [("answer", pa.string()), ("score", pa.float32()), ("start", pa.int32()), ("end", pa.int32())]
    )

    def __init__(
        self, model: Model, options: Options, max_answer_len: int = 15, handle_impossible_answer: bool = False
    ) -> None:
        super().__init__(model, options)
        check_positive(max_answer_len=max_answer_len)
        check_value("handle_impossible_answer", handle_impossible_answer, bool)
        self.require_offsets()
        self.may_be_unanswered = handle_impossible_answer
        self.max_answer_len = max_answer_len
        self.window = options.max_length or min(self.window, _WINDOW)
        self.room(self.pair_template, 1)

    def encode(self, columns: Columns) -> Encoded[_State]:
        template, room = self.pair_template, self.room(self.pair_template)
        questions, contexts = (
            self.model.tokenizer.encode(NormalizedTexts(columns[0]).texts),
            NormalizedTexts(columns[1]),
        )
        words = find_words(self.model.tokenizer, contexts.texts)
        lengths = words.tokens.lengths
        # A question is cut only where it would leave the context less than a quarter of the window.
        asked = first_windows(questions, room - np.minimum(lengths, max(room // 4, 1)))
        cut = self.cut_rows(questions.lengths + lengths, room) | (asked.lengths < questions.lengths)
        rooms = room - asked.lengths
        overlap = min(self.window // 2, _OVERLAP)
        steps = np.maximum(np.where(rooms > overlap + 8, rooms - overlap, rooms // 2), 1)
        counts = 1 + (self.long_text == "window") * -(-np.maximum(lengths - rooms, 0) // steps)
        rows = np.arange(len(lengths)).repeat(counts)
        offsets = ranges(np.zeros_like(counts), counts) * steps[rows]
        windows = Windows(words.tokens, rows, offsets, np.minimum(lengths[rows] - offsets, rooms[rows]))
        sequences = assemble(template, Windows(questions, rows, offsets * 0, asked.lengths[rows]), windows)
        firsts = sequences.starts + len(template.specials[0] + template.specials[1]) + asked.lengths[rows]
        return Encoded(sequences, rows, cut, _State(contexts, words, windows, firsts))

    def decode(self, encoded: Encoded[_State], outputs: Array) -> pa.Array:
        state = encoded.state
        contexts = state.contexts.given
        rows = np.arange(len(contexts)).repeat(state.words.tokens.lengths)
        starts, ends = (state.contexts.original_offsets(rows, offsets) for offsets in _word_bounds(state.words))
        found: list[dict[str, dict[str, Any]]] = [{} for _ in contexts]
        unanswered = np.ones(len(found))
        places = (state.windows.rows, state.windows.starts, state.windows.lengths, state.firsts)
        for row, token, length, first, leading in zip(*places, encoded.sequences.starts, strict=True):
            # The leading token takes part in the softmax, as the model's way to say "not here".
            logits = np.concatenate([outputs[leading : leading + 1], outputs[first : first + length]])
            probabilities = softmax(logits.T)
            unanswered[row] = min(unanswered[row], probabilities[:, 0].prod())
            for a, b, score in self._best_spans(*probabilities[:, 1:]):
                start, end = int(starts[token + a]), int(ends[token + b])
                if text := contexts[row][start:end]:
                    new = {"answer": text, "score": 0.0, "start": start, "end": end}
                    found[row].setdefault(text.lower(), new)["score"] += score
        if self.may_be_unanswered:
            for answers, score in zip(found, unanswered.tolist(), strict=True):
                answers[""] = {"answer": "", "score": score, "start": 0, "end": 0}
        best = [max(answers.values(), key=lambda answer: answer["score"], default={}) for answers in found]
        return pa.array(best, self.result_type)

    def _best_spans(self, starts: Array, ends: Array) -> list[tuple[int, int, float]]:
        if not len(starts):
            return []
        width = self.max_answer_len
        scores = (starts[:, None] * sliding_window_view(np.append(ends, np.zeros(width - 1)), width)).ravel()
        best = np.argpartition(-scores, min(_CANDIDATES, len(scores) - 1))[:_CANDIDATES]
        best = best[np.argsort(-scores[best])].tolist()
        return [(i // width, i // width + i % width, scores[i]) for i in best if i // width + i % width < len(ends)]


def _word_bounds(words: Words) -> tuple[Array, Array]:
    """For each token, where its whole word starts and ends."""
    firsts = np.flatnonzero(words.begins_word | ~words.in_word)
    sizes = np.diff(firsts, append=len(words.starts))
    return words.starts[firsts].repeat(sizes), words.ends[firsts + sizes - 1].repeat(sizes)
