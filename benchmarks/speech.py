"""Times transcription through Spark local[2], in turns with the pipeline and faster-whisper, and scores the texts.

It needs espeak-ng. Every peer is greedy, as we are, and reads the files with our reader.
"""

import argparse
import os
import re
import sys
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import jiwer
import numpy as np
import pandas as pd
from pyspark.sql.functions import pandas_udf

from benchmarks.speech_data import RATE, clips, long_recording
from benchmarks.timing import report, seconds
from benchmarks.workload import session
from sparkinfer import transcription_udf
from sparkinfer.audio import read_audio

MODEL = "openai/whisper-base"
CONVERTED = Path("build/shapes/whisper-base-ct2").absolute()
BATCH_SIZE = 8


@cache
def _pipeline():
    import transformers

    return transformers.pipeline("automatic-speech-recognition", MODEL, device="cpu")


def with_pipeline(sounds, language):
    """Beyond 30 seconds it goes window after window, which its authors advise over `chunk_length_s`."""
    is_long = max(map(len, sounds)) > 30 * RATE
    generation = {"num_beams": 1, "language": language}
    outputs = _pipeline()(sounds, batch_size=BATCH_SIZE, return_timestamps=is_long, generate_kwargs=generation)
    return [output["text"] for output in outputs]


@cache
def _faster_whisper(compute_type):
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    return BatchedInferencePipeline(WhisperModel(str(CONVERTED), "cpu", compute_type=compute_type, cpu_threads=1))


def with_faster_whisper(compute_type, sounds, language):
    """It batches only within a recording, so clips are joined into one, and each has its language detected."""
    transcribe = partial(_faster_whisper(compute_type).transcribe, batch_size=BATCH_SIZE, beam_size=1, temperature=0)
    if max(map(len, sounds)) > 30 * RATE:
        return ["".join(part.text for part in transcribe(sound, language=language)[0]) for sound in sounds]
    bounds = np.cumsum([0, *map(len, sounds)]) / RATE
    places = [{"start": start, "end": end} for start, end in pairwise(bounds)]
    parts, _ = transcribe(np.concatenate(sounds), language or "en", multilingual=not language, clip_timestamps=places)
    texts = [""] * len(sounds)
    for part in parts:
        texts[bounds.searchsorted(part.start + 0.01) - 1] += part.text
    return texts


def convert():
    from ctranslate2.converters import TransformersConverter

    if not CONVERTED.exists():
        TransformersConverter(MODEL, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(str(CONVERTED))


def word_error_rate(spoken, heard):
    def words(text):
        return " ".join(re.sub(r"[^\w' ]", " ", text.lower()).split())

    return 100 * jiwer.wer(list(map(words, spoken)), list(map(words, heard)))


def _peer(transcribe, language):
    def run(files: pd.Series) -> pd.Series:
        return pd.Series(transcribe([read_audio(file, RATE) for file in files], language))

    return pandas_udf(run, "string")


def _rivals(language):
    """Each is a function from a column of files to one of texts."""
    from benchmarks import speech  # Workers must import these functions, and so keep their models.

    def ours(**options):
        udf = transcription_udf(MODEL, language, **options)
        return lambda files: udf(files).text

    return {
        "sparkinfer": ours(),
        "fast": ours(precision="fast"),
        "transformers pipeline": _peer(speech.with_pipeline, language),
        "faster-whisper": _peer(partial(speech.with_faster_whisper, "float32"), language),
        "faster-whisper at int8": _peer(partial(speech.with_faster_whisper, "int8"), language),
    }


def _frame(spark, rows):
    """Cached, in two partitions of about the same length."""
    rows = [(row["text"], row["content"]) for row in sorted(rows, key=lambda row: row["seconds"])]
    parts = spark.sparkContext.parallelize([rows[0::4] + rows[3::4], rows[1::4] + rows[2::4]], 2).flatMap(iter)
    frame = spark.createDataFrame(parts, "text string, content binary").cache()
    frame.count()
    return frame


def _transcribe(rival, frame, texts):
    texts += frame.select("text", rival("content")).collect()


def measure(spark, title, rivals, rounds):
    """`rounds` has the recordings of each."""
    rates, texts = {name: [] for name in rivals}, {name: [] for name in rivals}
    for rows in rounds:
        frame, length = _frame(spark, rows), sum(row["seconds"] for row in rows)
        for name, rival in rivals.items():
            rates[name].append(length / seconds(_transcribe, rival, frame, texts[name]))
    report(f"{title}: {MODEL}", {name: median(values) for name, values in rates.items()}, "seconds of sound/s")
    for name, pairs in texts.items():
        print(f"  {name:<44}word error rate {word_error_rate(*zip(*pairs, strict=True)):5.2f}%")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speech", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=["clips", "long"])
    parser.add_argument("--language", help="default: detected")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clips", type=int, default=20, help="in a round")
    parser.add_argument("--seconds", type=int, default=180, help="of the long recording that each core gets")
    given = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", PYSPARK_PYTHON=sys.executable)
    convert()
    spark, rivals, turns = session(), _rivals(given.language), range(given.rounds)
    short = clips(given.data, given.clips * given.rounds + 2)
    for rival in rivals.values():
        _transcribe(rival, _frame(spark, short[-2:]), [])
    if "clips" in given.cases:
        measure(spark, "clips", rivals, [short[turn * given.clips :][: given.clips] for turn in turns])
    if "long" in given.cases:
        rounds = [[long_recording(given.data, given.seconds, 2 * turn + core) for core in (0, 1)] for turn in turns]
        measure(spark, "long recordings", rivals, rounds)


if __name__ == "__main__":
    main()
