"""The kinds of output that a model is prepared to give."""

from enum import Enum


class Output(Enum):
    """Each value names the kind in messages, and in a prepared model's spec."""

    SEQUENCE_LOGITS = "sequence classification"
    """A logit for each label, for each sequence."""
    TOKEN_LOGITS = "token classification"
    """A logit for each label, for each token."""
    SPAN_LOGITS = "question answering"
    """For each token, the logits that an answer starts and ends there."""
    VECTOR = "embedding"
    """One vector for each sequence."""
    STATIC_VECTOR = "static embedding"
    """The same from a table of token vectors, with no network. A task that wants `VECTOR` takes this too."""
    GENERATED_TOKENS = "text generation"
    """A list of ids for each sequence, without the decoder's start token, and with the end token if it came.
    Where the request has "choices", which are lists of ids, the log-probability of each instead."""
    TRANSCRIPT = "transcription"
    """A `Transcript` for each `Utterance`."""
    OBJECTS = "a pipeline"
    """Python values for each input, as a transformers pipeline returns them."""
    TENSORS = "tensors"
    """For each input, a dict of arrays by name, as an engine gives them."""

    @property
    def per_token(self) -> bool:
        return self in (Output.TOKEN_LOGITS, Output.SPAN_LOGITS)


ENCODER_OUTPUTS = frozenset({Output.SEQUENCE_LOGITS, Output.TOKEN_LOGITS, Output.SPAN_LOGITS, Output.VECTOR})
"""Those that one pass over the tokens gives. They are float32."""
