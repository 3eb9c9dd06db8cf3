"""An answer to a prompt, by an encoder-decoder or a causal model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkinfer.errors import OptionError, RowError
from sparkinfer.models.prepared import Model
from sparkinfer.models.spec import Chat, Template
from sparkinfer.options import Options, check_value
from sparkinfer.sequences import Array, Sequences
from sparkinfer.tasks.answers import Answers, Choices, Structs, Texts
from sparkinfer.tasks.base import Columns, Encoded, Refusal
from sparkinfer.tasks.chat import TextEncoder, count_tokens, generation_chat, prompt_encoder
from sparkinfer.tasks.prompts import Conversation, Conversations, Prompt, PromptTemplate, shortened
from sparkinfer.tasks.text_output import TextOutputTask
from sparkinfer.tasks.windows import assemble, assemble_with_prompt, first_windows, truncated

_NEW_TOKENS = 256
_COUNTS = ("input_tokens", "output_tokens")
_MOST_ATTEMPTS = 4


class _Attempts(NamedTuple):
    """Those made so far, while some rows are answered again."""

    made: int
    prompts: Sequences
    outputs: Array
    """Each row's latest."""


class Generation(TextOutputTask[_Attempts | None]):
    name = "generation"
    default_long_text = "truncate"
    truncates_only_right = False

    def __init__(
        self,
        model: Model,
        options: Options,
        chat: bool | None = None,
        prefix: str | None = None,
        system: str | None = None,
        template: str | None = None,
        chat_options: Mapping[str, Any] | None = None,
        choices: Sequence[str] | None = None,
        schema: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        usage: bool = False,
        rendered_chat: Chat | None = None,
        now: datetime | None = None,
        **generation: Any,
    ) -> None:
        super().__init__(model, options)
        for name, value, hint in (
            ("chat", chat, bool | None),
            ("system", system, str | None),
            ("template", template, str | None),
            ("chat_options", chat_options, dict | None),
            ("stop", stop, str | list | tuple | None),
            ("seed", seed, int | None),
            ("usage", usage, bool),
        ):
            check_value(name, value, hint)
        if self.long_text == "window":
            raise OptionError("A prompt cannot be cut into windows. Pass long_text='truncate' or 'error'.")
        if chat and not self.spec.chat:
            raise OptionError("This model's tokenizer has no chat template for a lone user message. Leave chat out.")
        if chat_options and (chat is False or not self.spec.chat):
            raise OptionError("No chat template is applied here, so chat_options would do nothing. Leave it out.")
        self._system, self._usage, self.seed = system, usage, seed
        self._chat = None if chat is False else rendered_chat or generation_chat(model, system, chat_options)
        self._now = now or datetime.now()
        if self._chat:
            self.settled = {"rendered_chat": self._chat} | ({"now": self._now} if self._chat.dated else {})

        positions = self.spec.max_positions or self.spec.window
        length = self.spec.generation.get("max_new_tokens") or min(_NEW_TOKENS, positions // 2)
        # Greedy unless the user says otherwise, so that a retried task gives the same rows.
        self.set_generation({"do_sample": False, "max_new_tokens": length}, generation)
        self._answers = self._kind_of_answer(choices, schema, stop, generation)
        self.result_type, self.blank = self._answers.type, self._answers.blank
        if usage:
            self.result_type = pa.struct([("result", self.result_type), *((name, pa.int32()) for name in _COUNTS)])
            self.blank = {"result": self.blank, **dict.fromkeys(_COUNTS, 0)}
        if self.spec.is_causal and self.spec.max_positions:
            self.window = min(self.window, positions - self.settings["max_new_tokens"])
            if self.window < 1:
                raise OptionError(f"max_new_tokens must leave room for a prompt in the model's {positions} positions.")

        self.prefix = (self.spec.config.get("prefix") or "") if prefix is None else prefix
        opening = f"{system}\n\n{self.prefix}" if system and not self._chat else self.prefix
        self._template = PromptTemplate("{text}" if template is None else template, opening, self._chat)
        self.signatures = (self._template.fields,)
        self.also_reads = "any type" if template else "conversations" if self._chat else None
        self._is_raw = not (self._chat or template or system) and (chat is False or not (choices or schema))
        """Whether a text is the whole prompt, control tokens and all."""
        self._keeps_end = self.spec.tokenizer.truncates_left or (self.spec.is_causal and not (self._chat or template))
        # A chat template writes the special tokens itself.
        self._specials = Template([[], []]) if self._chat else self.spec.tokenizer.single
        self.prompt_tokens = count_tokens(model, "".join(self._template.fill([""] * len(self._template.fields)).parts))
        self.room(self._specials, self.prompt_tokens)

    def _kind_of_answer(
        self,
        choices: Sequence[str] | None,
        schema: Mapping[str, Any] | None,
        stop: str | Sequence[str] | None,
        generation: Mapping[str, Any],
    ) -> Answers:
        if (choices is not None) + (schema is not None) + bool(stop) > 1:
            raise OptionError("choices, schema and stop each decide where the answer ends. Pass only one of them.")
        if choices is not None:
            return Choices(self, choices, self._chat, generation)
        return Texts(self, stop) if schema is None else Structs(self, schema, generation)

    def text_columns(self, columns: Columns) -> Columns:
        """A row is blank only if all its values are."""
        return [list(map(_all_text, zip(*columns, strict=True)))]

    def encode(self, columns: Columns) -> Encoded[_Attempts | None]:
        if self._is_raw:
            return self._encode_raw(columns[0])
        prompts, filled, causes = [], [], {}
        for row, values in enumerate(zip(*columns, strict=True)):
            try:
                prompts.append(prompt := self._prompt(values))
                filled.append(prompt.fill(prompt.values))
            except RowError as error:
                causes[row] = str(error)
        if causes:
            raise Refusal(causes)
        tokens, room = TextEncoder(self.model).encode(filled), self.room(self._specials)
        cut = self.cut_rows(tokens.lengths, room)
        if cut.any():
            rows = zip(tokens.tolist(), prompts, cut, strict=True)
            tokens = Sequences.of([shortened(self.model, p, room, self._keeps_end) if c else ids for ids, p, c in rows])
        windows = first_windows(tokens, room)
        return Encoded(assemble(self._specials, windows), windows.rows, cut, None)

    def follow_up(self, encoded: Encoded[_Attempts | None], outputs: Array) -> Encoded[_Attempts | None] | None:
        """A struct that was caught in a loop is written again, from where the loop began."""
        attempts = _with_latest(encoded, outputs)
        if not isinstance(self._answers, Structs) or attempts.made == _MOST_ATTEMPTS:
            return None
        unfinished = encoded.owners[self.reached_limit(outputs)].tolist()
        beginnings = {row: ids for row in unfinished if (ids := self._answers.way_out(attempts.outputs[row]))}
        if not beginnings:
            return None
        rows = np.array(list(beginnings))
        encoded.cut[rows] = True
        batch = replace(attempts.prompts.take(rows), per_row={"beginning": np.fromiter(beginnings.values(), object)})
        return Encoded(batch, rows, encoded.cut, attempts)

    def decode(self, encoded: Encoded[_Attempts | None], outputs: Array) -> pa.Array:
        _, prompts, outputs = _with_latest(encoded, outputs)
        results = self._answers.decode(encoded, outputs)
        if not self._usage:
            return results
        counts = (pa.array(count, pa.int32()) for count in (prompts.lengths, self.output_tokens(outputs)))
        return pa.StructArray.from_arrays([results, *counts], fields=list(self.result_type))

    def _prompt(self, values: Sequence[str]) -> Prompt:
        if isinstance(values[0], Conversation):
            return self._conversations.prompt(values[0])
        return Prompt(values, self._template.fill)

    @cached_property
    def _conversations(self) -> Conversations:
        assert self._chat is not None
        return Conversations(self.model, self._chat, self._system, self._now)

    def _encode_raw(self, texts: Sequence[str]) -> Encoded[_Attempts | None]:
        encoder = prompt_encoder(self.model, self.prefix)
        tokens = encoder.encode([self.prefix + text for text in texts])
        cut = self.cut_rows(tokens.lengths, self.room(self._specials))
        keep = partial(truncated, room=self.room(self._specials, sum(encoder.frame)), from_left=self._keeps_end)
        sequences, windows = assemble_with_prompt(self._specials, tokens, encoder.frame, keep)
        return Encoded(sequences, windows.rows, cut, None)


def _with_latest(encoded: Encoded[_Attempts | None], outputs: Array) -> _Attempts:
    if encoded.state is None:
        return _Attempts(1, encoded.sequences, outputs)
    merged = encoded.state.outputs.copy()
    merged[encoded.owners] = outputs
    return _Attempts(encoded.state.made + 1, encoded.state.prompts, merged)


def _all_text(values: Sequence[Any]) -> str | None:
    """None where a value is null or is not text, which is for others to deal with."""
    if isinstance(values[0], Conversation):
        values = values[0].column("content")
    return "".join(values) if all(isinstance(value, str) for value in values) else None
