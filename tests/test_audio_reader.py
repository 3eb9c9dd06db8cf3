"""Reading and resampling sound files."""

import socket

import numpy as np
import pytest

from sparkinfer.audio import read_audio, stream_audio, wav_file
from sparkinfer.errors import RowError
from tests.recordings import encoded, tone


@pytest.mark.parametrize(
    ("container", "codec", "rate", "picture"),
    [
        ("wav", "pcm_s24le", 44_100, False),
        ("wav", "pcm_mulaw", 8000, False),
        ("aiff", "pcm_s16be", 22_050, False),
        ("flac", "flac", 96_000, False),
        ("mp3", "libmp3lame", 44_100, False),
        ("ogg", "libopus", 48_000, False),
        ("ipod", "aac", 44_100, False),
        ("adts", "aac", 32_000, False),
        ("webm", "libopus", 48_000, False),
        ("mp4", "aac", 48_000, True),
        ("matroska", "flac", 48_000, True),
        ("avi", "libmp3lame", 44_100, True),
    ],
)
def test_every_usual_container_gives_the_same_sound(container, codec, rate, picture):
    stereo = np.stack([tone(1, rate)] * 2, 1)
    samples = read_audio(encoded(stereo, rate, container, codec, "stereo", picture), 16_000)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(16_000, abs=1000)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert samples[4000:12_000].std() == pytest.approx(tone(1).std(), rel=0.06)  # LAME scales by 0.95.


def test_samples_at_the_right_rate_are_untouched_and_channels_are_averaged():
    np.testing.assert_array_equal(read_audio(encoded(tone(1)), 16_000), tone(1))
    channels = np.random.default_rng(0).uniform(-1, 1, (5000, 8))
    np.testing.assert_allclose(read_audio(encoded(channels, layout="7.1"), 16_000), channels.mean(1), atol=1e-6)


def test_files_of_two_rates_that_were_joined_are_read_to_the_end():
    joined = b"".join(encoded(tone(1, rate), rate, "mp3", "libmp3lame") for rate in (44_100, 22_050))
    assert len(read_audio(joined, 16_000)) == pytest.approx(32_000, abs=3000)


def test_a_recording_comes_in_short_blocks_until_the_limit():
    assert max(map(len, stream_audio(wav_file(tone(30)), 16_000))) < 5 * 16_000
    with pytest.raises(RowError, match="longer than the limit of 20 seconds"):
        next(stream_audio(wav_file(tone(30)), 16_000, most_seconds=20))
    assert len(read_audio(wav_file(tone(20)), 16_000, most_seconds=20)) == 20 * 16_000
    assert len(read_audio(wav_file(tone(0)), 16_000)) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a readable recording. The file is empty"),
        (b"\0\0\0\x14ftypM4A \0\0\2\0M4A ", "cut short or damaged"),
        (b"/data/call.wav", "not a readable recording"),
        (wav_file(tone(1))[:20], "not a readable recording"),
        (encoded(None, container="mp4", picture=True), "no sound track"),
        (encoded(tone(1) * np.nan), "NaN"),
        (wav_file(tone(1), rate=1), "1 samples a second"),
    ],
    ids=range(7),
)
def test_what_is_no_recording_is_told_so(content, cause):
    with pytest.raises(RowError, match=cause):
        read_audio(content, 16_000)


def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav_file(tone(1)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        places = [tmp_path / "other.wav", f"http://127.0.0.1:{server.getsockname()[1]}/other.wav"]
        for text in ["ffconcat version 1.0\nfile other.wav\n", *map(playlist.format, places)]:
            with pytest.raises(RowError, match="not a readable recording"):
                read_audio(text.encode(), 16_000)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_tag_that_is_not_utf8_does_not_matter():
    plain, tag = wav_file(tone(1)), b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    assert len(read_audio(plain[:36] + tag + plain[36:], 16_000)) == 16_000
