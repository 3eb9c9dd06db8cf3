"""The three kinds of answer to a prompt: free text, one of some choices, or a struct."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.grammar import grammar_of
from sparkinfer.models.spec import Chat
from sparkinfer.models.stop_strings import StopStrings
from sparkinfer.options import SAMPLING_SETTINGS
from sparkinfer.sequences import Array
from sparkinfer.tasks.answer_schema import AnswerSchema
from sparkinfer.tasks.base import Encoded, softmax
from sparkinfer.tasks.chat import Filled, TextEncoder
from sparkinfer.tasks.json_loops import ways_out
from sparkinfer.tasks.text_output import TextOutputTask

_BASIC_SETTINGS = {"bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id", "max_new_tokens"}
_PENALTIES = {"repetition_penalty", "encoder_repetition_penalty"}
_SCHEMA_SETTINGS = {*_BASIC_SETTINGS, *_PENALTIES, *SAMPLING_SETTINGS, "do_sample"}
"""Those that ban no token. Any other could leave the grammar with none."""
_NEUTRAL = [("num_beams", 1), ("do_sample", False)]


class Answers(Protocol):
    """Each, when it is made, puts into the task's settings what the backend needs to know of it."""

    type: pa.DataType
    blank: object

    def decode(self, encoded: Encoded[Any], outputs: Array) -> pa.Array: ...


class Texts:
    type = pa.string()
    blank: object = ""

    def __init__(self, task: TextOutputTask[Any], stop: str | Sequence[str] | None) -> None:
        self._task = task
        if stop:
            strings = _strings("stop", [stop] if isinstance(stop, str) else stop)
            task.settings["stop"] = {"strings": strings, "cleans_spaces": task.cleans_spaces}
        self._stop = StopStrings.of(task.model, task.settings)

    def decode(self, encoded: Encoded[Any], outputs: Array) -> pa.Array:
        texts = self._task.texts_of(outputs)
        ends = [self._stop.start_in(text) if self._stop else None for text in texts]
        encoded.cut |= self._task.reached_limit(outputs) & np.array([end is None for end in ends], bool)
        return pa.array([text[:end] for text, end in zip(texts, ends, strict=True)], self.type)


class Choices:
    type = pa.struct([("label", pa.string()), ("score", pa.float32())])
    blank: object = None

    def __init__(
        self, task: TextOutputTask[Any], choices: Sequence[str], chat: Chat | None, given: Mapping[str, Any]
    ) -> None:
        self._labels = _strings("choices", choices)
        _keep_only(_BASIC_SETTINGS, task, given, "choices are scored and not generated")
        opening, closing = [], [_end_of_answer(task, chat)]
        if not task.spec.is_causal:
            opening, declared = task.spec.tokenizer.single.specials
            closing = declared or closing
        own = TextEncoder(task.model).encode([Filled(["", ""], [label]) for label in self._labels]).tolist()
        for label, ids in zip(self._labels, own, strict=True):
            if not ids or task.unknown_id in ids:
                raise ModelError(f"This model's vocabulary cannot write the choice {label!r}. Spell it otherwise.")
            if own.count(ids) > 1:
                raise OptionError(f"The model cannot tell the choice {label!r} from another. Leave one out.")
        if len(own) < 2:
            raise OptionError("choices needs two answers or more.")
        answers = [opening + ids + closing for ids in own]
        task.settings |= {"choices": answers, "max_new_tokens": max(map(len, answers))}

    def decode(self, encoded: Encoded[Any], outputs: Array) -> pa.Array:
        labels = pa.array(self._labels).take(outputs.argmax(axis=1))
        return pa.StructArray.from_arrays([labels, pa.array(softmax(outputs).max(axis=1))], fields=list(self.type))


class Structs:
    blank: object = None

    def __init__(self, task: TextOutputTask[Any], schema: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        self._schema, self._limit = AnswerSchema.of(schema), task.settings["max_new_tokens"]
        self.type = self._schema.type
        _keep_only(_SCHEMA_SETTINGS, task, given, "schema decides which tokens may follow, for one beam")
        _end_of_answer(task, None)
        task.settings["json_schema"] = json.dumps(self._schema.enforced)
        grammar = grammar_of(task.model, task.settings)
        assert grammar is not None
        self._grammar = grammar

    def way_out(self, ids: list[int]) -> list[int] | None:
        """For an answer that the limit found going round in a loop, a beginning that leaves the loop."""
        beginnings = map(self._grammar.as_beginning, ways_out(self._grammar.text(ids)))
        return next(filter(None, beginnings), None)

    def decode(self, encoded: Encoded[Any], outputs: Array) -> pa.Array:
        values = [None] * len(outputs)
        for row, ids in enumerate(outputs):
            try:
                values[row] = self._schema.convert(json.loads(self._grammar.text(ids), parse_float=Decimal))
            except json.JSONDecodeError:  # No beginning of an object is JSON.
                encoded.failures[row] = (
                    f"The answer was not finished within max_new_tokens={self._limit}. Raise that, or bound the "
                    "schema's arrays and strings with maxItems and maxLength."
                )
            except (ValueError, ArithmeticError):
                encoded.failures[row] = "The answer has a value that its type cannot hold, such as 30 February."
        return pa.array(values, self.type)


def _strings(name: str, values: Sequence[str]) -> list[str]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) and value for value in values):
        raise OptionError(f"{name} must be a list of strings, none of them empty.")
    return list(values)


def _keep_only(names: set[str], task: TextOutputTask[Any], given: Mapping[str, Any], reason: str) -> None:
    """Drops the model's other settings, and refuses the user's."""
    for name, value in given.items():
        if name not in names and value is not None and (name, value) not in _NEUTRAL:
            raise OptionError(f"{name} cannot apply, since {reason}. Leave it out.")
    task.settings = {name: value for name, value in task.settings.items() if name in names}


def _end_of_answer(task: TextOutputTask[Any], chat: Chat | None) -> int:
    """Of the model's end tokens, the one with which its chat closes a turn, or else the first."""
    if task.settings.get("eos_token_id") in (None, []):
        raise ModelError("This model declares no token that ends an answer. Pass eos_token_id.")
    ends: list[int] = np.ravel(task.settings["eos_token_id"]).tolist()
    closing = task.model.tokenizer.encode([chat.after]).tolist()[0] if chat else []
    return next((token for token in closing if token in ends), ends[0])
