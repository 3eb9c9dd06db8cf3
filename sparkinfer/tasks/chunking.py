"""Pieces of a document that fit a model, with their offsets. Only the tokenizer is used."""

import pyarrow as pa

from sparkinfer.errors import OptionError
from sparkinfer.models.prepared import Model
from sparkinfer.options import Options, check_positive
from sparkinfer.sequences import Array
from sparkinfer.tasks.base import Columns, Encoded, Task
from sparkinfer.tasks.chat import count_tokens
from sparkinfer.tasks.text_splitter import TextSplitter

_Chunks = list[list[tuple[str, int, int]]]


class Chunking(Task[_Chunks]):
    name = "chunk"
    output = None
    result_type = pa.list_(pa.struct([("text", pa.string()), ("start", pa.int32()), ("end", pa.int32())]))
    blank = ()

    def __init__(self, model: Model, options: Options, max_tokens: int | None = None, overlap: int = 0) -> None:
        super().__init__(model, options)
        check_positive(max_tokens=max_tokens)
        self.window = max_tokens or self.window
        self.prompt = self.spec.pooling.default_prompt if self.spec.pooling else ""
        room = self.room(self.spec.tokenizer.single, count_tokens(model, self.prompt))
        if type(overlap) is not int or not 0 <= overlap <= room * 3 // 4:
            raise OptionError(f"overlap must be from 0 to {room * 3 // 4} tokens here, not {overlap!r}.")
        self.overlap = overlap

    def encode(self, columns: Columns) -> Encoded[_Chunks]:
        room = self.room(self.spec.tokenizer.single)
        chunks = [
            [
                (text[a:b], a, b)
                for a, b in TextSplitter(self.model.tokenizer, text, room, self.prompt).pack(self.overlap)
            ]
            for text in columns[0]
        ]
        return Encoded.without_model(len(chunks), chunks)

    def decode(self, encoded: Encoded[_Chunks], outputs: Array) -> pa.Array:
        return pa.array(encoded.state, self.result_type)
