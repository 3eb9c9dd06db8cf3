"""What the driver learns about a speech recognition model, beyond its `ModelSpec`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

RECOGNITION = "automatic-speech-recognition"
MEL_FILTERS_FILE = "sparkinfer-mel-filters.npy"
_FILE = "sparkinfer-speech.json"


@dataclass(frozen=True)
class WhisperSpec:
    """Whisper starts from `start_id`, a language, `task_id` and, unless times are wanted, `no_timestamps_id`."""

    fft_size: int
    hop: int
    start_id: int
    end_id: int
    """Only the tokens below it are text."""
    task_id: int | None
    """None for an English-only model, which is given no language either."""
    no_timestamps_id: int
    """The token for no speech comes just before it, and the timestamps follow it."""
    latest_first_timestamp: int | None
    suppressed: list[int]
    suppressed_at_first: list[int]
    language_ids: dict[str, int]

    @property
    def first_timestamp_id(self) -> int:
        return self.no_timestamps_id + 1


@dataclass(frozen=True)
class SpeechSpec:
    rate: int
    window_seconds: float
    is_ctc: bool
    languages: dict[str, str] = field(default_factory=dict)
    """The model's code for each language that it can be asked for: by that code, and by name in lower case."""
    default_language: str | None = None
    whisper: WhisperSpec | None = None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "SpeechSpec":
        spec = json.loads((folder / _FILE).read_bytes())
        return cls(**spec | {"whisper": spec["whisper"] and WhisperSpec(**spec["whisper"])})
