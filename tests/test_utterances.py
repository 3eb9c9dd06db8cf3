"""How a recording is cut, and what the task makes of a model's transcripts. No model runs here."""

import tracemalloc

import numpy as np
import pytest

from sparkinfer.audio import wav_file
from sparkinfer.runner.job import plan
from sparkinfer.speech import Segment, Transcript, may_have_speech
from sparkinfer.tasks.transcription import Transcription
from sparkinfer.tasks.utterances import cut_at_pauses
from tests.recordings import noise, spoken, tone

RATE, ENGLISH = 16_000, spoken("english")


@pytest.mark.parametrize("seconds", [0, 0.01, 30, 30.01, 34.9, 35, 61, 200])
@pytest.mark.parametrize("block", [1000, 10**7])
def test_the_parts_are_the_whole_recording_and_each_fits_the_window(seconds, block):
    sound = np.resize(ENGLISH, int(seconds * RATE))
    parts = list(cut_at_pauses(np.split(sound, range(block, len(sound), block)), RATE, 30))
    np.testing.assert_array_equal(np.concatenate([sound[:0], *parts]), sound)
    assert len(parts) == (seconds > 0) if seconds <= 30 else all(5 <= len(part) / RATE <= 30 for part in parts)


def test_cuts_fall_in_pauses_even_under_noise():
    sound = np.resize(ENGLISH, 120 * RATE)
    parts = list(cut_at_pauses([sound + noise(120, level=0.01)], RATE, 30))
    for cut in np.cumsum(list(map(len, parts)))[:-1]:
        assert sound[cut - 800 : cut + 800].std() < 0.05 * sound.std()
    assert len(parts) == 5


@pytest.mark.parametrize("slope", [0, 1, 2])
@pytest.mark.parametrize("level", [1e-4, 0.2])
def test_steady_noise_has_no_speech_but_speech_under_it_has(slope, level):
    assert not any(may_have_speech(noise(30, slope, level, seed), RATE) for seed in range(3))
    sound = noise(30, slope, level)
    sound[RATE : 2 * RATE] += ENGLISH[:RATE] * level / ENGLISH[:RATE].std()
    assert may_have_speech(sound, RATE)


def test_a_hum_has_no_speech_and_one_quiet_word_has():
    assert not may_have_speech(tone(5, pitch=50) + tone(5, pitch=150) + 0.1, RATE)
    assert may_have_speech(ENGLISH[2000:7000] / 300, RATE)


@pytest.fixture(scope="module")
def task():
    return plan(Transcription, "openai/whisper-tiny", {}, timestamps=True).task()


def heard(task, sound, model):
    """The result, and whether it was cut, where `model` stands in: from seconds and a language to a transcript."""
    following = task.encode([[sound if isinstance(sound, bytes) else wav_file(sound)]])
    while following:
        encoded = following
        transcripts = (model(len(one.samples) / RATE, one.language) for one in encoded.batch.values)
        outputs = np.fromiter(transcripts, object)
        following = task.follow_up(encoded, outputs)
    return task.decode(encoded, outputs).to_pylist()[0], bool(encoded.cut[0])


def saying(text, seconds, language="en", **more):
    return Transcript([Segment(text, 0, seconds)], language, **more)


def test_a_loop_is_heard_again_in_halves(task):
    row, cut = heard(task, ENGLISH, lambda seconds, _: saying(" and so on," * (30 if seconds > 6 else 1), seconds))
    assert (row["text"], cut) == ("and so on, and so on,", False)
    assert row["segments"][0]["end"] == row["segments"][1]["start"]


def test_a_loop_that_stays_is_said_once_and_counts_as_a_cut(task):
    row, cut = heard(task, ENGLISH[: 3 * RATE], lambda seconds, _: saying(" Well" + " I mean" * 40, seconds))
    assert (row["text"], cut) == ("Well I mean", True)
    row, cut = heard(task, ENGLISH, lambda seconds, _: saying(" No, no, no, no, no, no.", seconds))
    assert (row["text"], cut) == ("No, no, no, no, no, no.", False)


def test_what_the_model_left_unfinished_is_heard_again(task):
    def model(seconds, _):
        return saying("你好。", 4, "zh", resume_at=4.0) if seconds > 6 else saying("再见。", 30, "zh")

    row, _ = heard(task, ENGLISH, model)
    assert row["text"] == "你好。再见。"
    assert [(one["start"], one["end"]) for one in row["segments"]] == [(0, 4), (4, round(len(ENGLISH) / RATE, 2))]


def test_the_first_words_settle_the_language_of_the_whole_recording(task):
    guesses = iter(["fr", "cy"])

    def model(seconds, language):
        language = language or next(guesses)
        return saying(language, seconds, language)

    row, _ = heard(task, np.resize(ENGLISH, 40 * RATE), model)
    assert (row["text"], row["language"]) == ("fr fr", "fr")


def test_memory_does_not_grow_with_the_length(task, monkeypatch):
    monkeypatch.setattr("sparkinfer.tasks.transcription._PARTS_A_ROUND", 2)
    file = wav_file(np.resize(ENGLISH, 900 * RATE))
    tracemalloc.start()
    row, _ = heard(task, file, lambda seconds, _: saying("a", seconds))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row["segments"][-1]["end"] == 900
    assert peak < 0.5 * 900 * RATE * 4
