"""The tokenizers that workers use. All but the last resort load without transformers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from sparkinfer.models.spec import TokenizerSpec
from sparkinfer.models.word_cache import WordCache, encode_with_offsets, splits_at_spaces
from sparkinfer.sequences import Array, Sequences

TOKENIZER_FILE = "sparkinfer-tokenizer.json"
SOURCE_PIECES_FILE = "sparkinfer-source.spm"
TARGET_PIECES_FILE = "sparkinfer-target.spm"
UNKNOWN_CHARACTER = "\ufffd"

_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer(ABC):
    def __init__(self, spec: TokenizerSpec) -> None:
        self._spec = spec
        self._special = frozenset(spec.special_ids)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Sequences:
        """The texts' own tokens: whole, and with no special tokens added."""

    @abstractmethod
    def _decode(self, rows: list[list[int]], skips_special: bool) -> list[str]: ...

    def decode(
        self, rows: Sequence[Sequence[int]], marks_unknown: bool = False, cleans_spaces: bool | None = None
    ) -> list[str]:
        """Without special tokens. With `marks_unknown`, the unknown token gives U+FFFD.

        `cleans_spaces` overrides the tokenizer's own setting for the space before punctuation.
        """
        texts = self._decode([[i for i in row if i not in self._special] for row in rows], skips_special=True)
        for at, row in enumerate(rows):
            if marks_unknown and self._spec.unknown_id in row:
                texts[at] = self._decode_with_unknown(row)
        if self._spec.cleans_spaces if cleans_spaces is None else cleans_spaces:
            for spaced in _SPACED:
                texts = [text.replace(spaced, spaced.strip()) for text in texts]
        return texts

    def _decode_with_unknown(self, row: Sequence[int]) -> str:
        unknown = self._spec.unknown_id
        hidden = (self._special | set(self._spec.control_tokens.values())) - {unknown}
        alone = [i for i in row if i == unknown][:1]
        text, spelling = self._decode([[i for i in row if i not in hidden], alone], skips_special=False)
        return text.replace(spelling.strip(), UNKNOWN_CHARACTER)


class FastTokenizer(Tokenizer):
    def __init__(self, folder: Path, spec: TokenizerSpec) -> None:
        import tokenizers

        super().__init__(spec)
        self.backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self.backend.no_padding()
        self.backend.no_truncation()
        self._words = WordCache(self.backend) if splits_at_spaces(self.backend) else None

    def encode(self, texts: Sequence[str]) -> Sequences:
        if self._words and _is_bulk(texts):
            return self._words.encode(texts, with_offsets=False)[0]
        if len(texts) == 1:  # Waking the library's threads takes longer than one sentence.
            return Sequences.of([self.backend.encode(texts[0], add_special_tokens=False).ids])
        return Sequences.of([e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)])

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Sequences, Array]:
        """Also each token's start and end in its text, in code points."""
        if self._words and _is_bulk(texts):
            tokens, spans = self._words.encode(texts, with_offsets=True)
            assert spans is not None
            return tokens, spans
        return encode_with_offsets(self.backend, texts)

    def _decode(self, rows: list[list[int]], skips_special: bool) -> list[str]:
        return list(self.backend.decode_batch(rows, skip_special_tokens=skips_special))


class PieceTokenizer(Tokenizer):
    """Marian's and M2M100's: SentencePiece cuts the text, and a vocabulary of their own numbers the pieces."""

    def __init__(self, folder: Path, spec: TokenizerSpec) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(spec)
        self._source = SentencePieceProcessor(model_file=str(folder / SOURCE_PIECES_FILE))
        self._target = SentencePieceProcessor(model_file=str(folder / TARGET_PIECES_FILE))
        vocabulary = json.loads((folder / TOKENIZER_FILE).read_bytes())
        self._ids: dict[str, int] = vocabulary["source"]
        self._pieces: dict[int, str] = {i: piece for piece, i in vocabulary["target"].items()}
        if spec.unknown_id is not None:  # SentencePiece would write its own with a space on each side.
            self._pieces[spec.unknown_id] = UNKNOWN_CHARACTER
        self._literals = re.compile(f"({'|'.join(map(re.escape, vocabulary['literals']))})")

    def encode(self, texts: Sequence[str]) -> Sequences:
        return Sequences.of([self._encode(text) for text in texts])

    def _encode(self, text: str) -> list[int]:
        pieces: list[str] = []
        for i, part in enumerate(self._literals.split(text)):
            pieces += [part] if i % 2 else self._source.encode(part, out_type=str)
        return [self._ids.get(piece, self._spec.unknown_id or 0) for piece in pieces]

    def _decode(self, rows: list[list[int]], skips_special: bool) -> list[str]:
        pieces = ([self._pieces[i] for i in row if i in self._pieces] for row in rows)
        return [self._target.decode_pieces(row).replace("▁", " ").strip() if row else "" for row in pieces]


class TransformersTokenizer(Tokenizer):
    def __init__(self, folder: Path, spec: TokenizerSpec, trust_remote_code: bool) -> None:
        from sparkinfer.models.loading import load_auto_tokenizer

        super().__init__(spec)
        self._tokenizer = load_auto_tokenizer(folder, trust_remote_code)

    def encode(self, texts: Sequence[str]) -> Sequences:
        return Sequences.of([self._tokenizer.encode(t, add_special_tokens=False, verbose=False) for t in texts])

    def _decode(self, rows: list[list[int]], skips_special: bool) -> list[str]:
        return [self._tokenizer.decode(row, skip_special_tokens=skips_special) for row in rows]


def _is_bulk(texts: Sequence[str]) -> bool:
    return len(texts) > 16 or sum(map(len, texts)) > 2000


def load_tokenizer(folder: Path, spec: TokenizerSpec, trust_remote_code: bool) -> Tokenizer:
    if spec.kind == "tokenizers":
        return FastTokenizer(folder, spec)
    if spec.kind == "sentencepiece":
        return PieceTokenizer(folder, spec)
    return TransformersTokenizer(folder, spec, trust_remote_code)
