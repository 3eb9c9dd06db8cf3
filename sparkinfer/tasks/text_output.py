"""What the tasks that generate text share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparkinfer.errors import ModelError, OptionError
from sparkinfer.models.outputs import Output
from sparkinfer.options import SAMPLING_SETTINGS, GeneratingOptions, check_positive
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Encoded, State, Task


class TextOutputTask(Task[State]):
    output = Output.GENERATED_TOKENS
    keywords = GeneratingOptions
    result_type = pa.string()
    blank: object = ""
    _sampling_keywords: list[str]

    def require_encoder_decoder(self) -> None:
        if self.spec.is_causal:
            raise ModelError(f"{self.name} needs an encoder-decoder model. Prompt a causal one with generation_udf.")

    def set_generation(self, for_task: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """The model's settings, under those that it declares for this task, under the user's."""
        check_positive(num_beams=overrides.get("num_beams"), max_new_tokens=overrides.get("max_new_tokens"))
        settings = {**self.spec.generation, **for_task, **overrides, "num_return_sequences": 1}
        self.cleans_spaces: bool | None = settings.pop("clean_up_tokenization_spaces", None)
        # max_length counts the decoder's start token. 20 is generate's own default, which old checkpoints saved.
        total = settings.pop("max_length", None)
        total = self.spec.window if total in (None, 20) else total
        positions = self.spec.max_positions
        settings.setdefault("max_new_tokens", min(total, positions or total) - 1)
        if positions and settings["max_new_tokens"] > positions:
            raise OptionError(f"max_new_tokens must be at most this model's {positions} positions.")
        self.settings = settings
        self.samples = bool(settings.get("do_sample"))
        self._sampling_keywords = [] if "do_sample" in overrides else sorted(SAMPLING_SETTINGS & overrides.keys())

    def refuse_mistakes(self) -> None:
        super().refuse_mistakes()
        if not self.samples and (idle := self._sampling_keywords + ["seed"] * (self.seed is not None)):
            raise OptionError(f"{idle[0]} has no effect without sampling. Pass do_sample=True, or leave it out.")

    def output_tokens(self, outputs: Array) -> Array:
        """For each output, the tokens that were written, or those of the choice that won."""
        if outputs.dtype == object:
            return np.fromiter(map(len, outputs), np.int64, len(outputs))
        counts: Array = np.array(list(map(len, self.settings["choices"])))[outputs.argmax(axis=1)]
        return counts

    def generated_texts(self, encoded: Encoded[State], outputs: Array) -> list[str]:
        """The text of each output. Rows whose output reached the limit are marked as cut."""
        encoded.cut[encoded.owners[self.reached_limit(outputs)]] = True
        return self.texts_of(outputs)

    def reached_limit(self, outputs: Array) -> Array:
        reached: Array = self.output_tokens(outputs) >= self.settings["max_new_tokens"]
        return reached

    def texts_of(self, outputs: Array, marks_unknown: bool = False) -> list[str]:
        # Not every tokenizer counts its language codes as special.
        codes = set(self.spec.languages.token_ids.values())
        rows = [[i for i in ids if i not in codes] for ids in outputs]
        return self.model.tokenizer.decode(rows, marks_unknown, self.cleans_spaces)
