"""Tokenizes each distinct word once. On one core, that is what keeps a GPU fed."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkinfer.sequences import Array, Sequences, ranges, starts_of

_MOST_WORDS = 300_000
_LONGEST_KEPT = 32
_WORDS_A_TEXT = 256
_TOKEN = np.dtype([("id", np.int32), ("start", np.int32), ("end", np.int32)])


def splits_at_spaces(backend: Any) -> bool:
    """Whether a text's tokens are those of its space-separated words, as with BERT's tokenizers."""
    parts = [type(part).__name__ for part in (backend.normalizer, backend.pre_tokenizer, backend.model)]
    added = backend.get_added_tokens_decoder().values()
    return parts == ["BertNormalizer", "BertPreTokenizer", "WordPiece"] and not any(
        token.lstrip or token.rstrip or token.content.split() != [token.content] for token in added
    )


def encode_with_offsets(backend: Any, texts: Sequence[str]) -> tuple[Sequences, Array]:
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    tokens = Sequences.of([e.ids for e in encodings])
    offsets = chain.from_iterable(chain.from_iterable(e.offsets for e in encodings))
    return tokens, np.fromiter(offsets, np.int64, 2 * len(tokens.ids)).reshape(-1, 2)


class WordCache:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}

    def encode(self, texts: Sequence[str], with_offsets: bool) -> tuple[Sequences, Array | None]:
        split = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        words = split.values.dictionary_encode()
        numbers, row_bounds = words.indices.to_numpy(), split.offsets.to_numpy()
        tokens, counts = self._look_up(words.dictionary.to_numpy(zero_copy_only=False).tolist())
        chosen = ranges(starts_of(counts)[numbers], counts[numbers])
        # Even an empty text is one word, so that no row's range is empty.
        sequences = Sequences(tokens["id"][chosen], np.add.reduceat(counts[numbers], row_bounds[:-1]))
        if not with_offsets:
            return sequences, None
        places = starts_of(pc.utf8_length(words.dictionary).to_numpy()[numbers] + 1)
        places = (places - places[row_bounds[:-1]].repeat(np.diff(row_bounds))).repeat(counts[numbers])
        return sequences, np.stack([tokens["start"][chosen] + places, tokens["end"][chosen] + places], axis=1)

    def _look_up(self, words: list[str]) -> tuple[Array, Array]:
        """The words' tokens end to end, and how many each has."""
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        new = [word for word in words if word not in self._known]
        self._known.update(zip(new, self._tokenize(new), strict=True))
        found = list(map(self._known.__getitem__, words))
        for word in new:
            if len(word) > _LONGEST_KEPT:
                del self._known[word]
        sizes = np.fromiter(map(len, found), np.int64, len(found))
        return np.frombuffer(b"".join(found), _TOKEN), sizes // _TOKEN.itemsize

    def _tokenize(self, words: list[str]) -> list[bytes]:
        """Joined into a few texts, since the library's cost for each text is that of several words."""
        places = starts_of(np.fromiter(map(len, words), np.int64, len(words)) + 1)
        texts = [" ".join(words[first : first + _WORDS_A_TEXT]) for first in range(0, len(words), _WORDS_A_TEXT)]
        sequences, offsets = encode_with_offsets(self._backend, texts)
        offsets += places[::_WORDS_A_TEXT].repeat(sequences.lengths)[:, None]
        owners = places.searchsorted(offsets[:, 0], "right") - 1
        packed = np.column_stack([sequences.ids, offsets - places[owners, None]]).astype(np.int32).tobytes()
        bounds = owners.searchsorted(np.arange(len(words) + 1)) * _TOKEN.itemsize
        return [packed[start:end] for start, end in pairwise(bounds.tolist())]
