"""Whisper's parts on the packed decoder, each against its definition."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import linear, scaled_dot_product_attention

from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.decoder.rules import Texts
from sparkinfer.backends.packed.decoder.whisper import cpu_attention
from sparkinfer.backends.packed.decoder.whisper.rules import Hearing, WhisperRules
from sparkinfer.models.speech_spec import WhisperSpec

END, START, ENGLISH, FRENCH, TASK, NO_SPEECH, NO_TIMESTAMPS, SIZE = *range(10, 17), 47
SPEC = WhisperSpec(
    400, 160, START, END, TASK, NO_TIMESTAMPS, 5, [*range(START, NO_TIMESTAMPS)], [], {"en": 12, "fr": 13}
)
NETWORK = SimpleNamespace(operations=Operations(), upload=torch.from_numpy, vocabulary=SimpleNamespace(size=SIZE))


def ruled(logits, ids, hearing, timestamps):
    logits = logits.clone()
    WhisperRules(SPEC, timestamps, NETWORK)(
        logits, Texts(np.array([ids]), np.array([len(ids)])), [{"hearing": hearing}]
    )
    return logits


@pytest.mark.parametrize("seed", range(10))
def test_timestamps_are_ruled_as_in_transformers(seed):
    config = SimpleNamespace(
        no_timestamps_token_id=NO_TIMESTAMPS, eos_token_id=END, bos_token_id=END, max_initial_timestamp_index=5
    )
    config.forced_decoder_ids = None
    theirs, ids = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=3), [START, ENGLISH, TASK]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(20):
        logits = torch.randn(1, SIZE, generator=generator) + 3 * (torch.arange(SIZE) < END)
        logits[:, SPEC.suppressed] = -torch.inf
        ours = ruled(logits, ids, Hearing(None), timestamps=True)
        assert ours.equal(theirs(torch.tensor([ids]), logits))
        ids.append(int(ours.argmax()))


@pytest.mark.parametrize(("given", "language"), [(None, FRENCH), (ENGLISH, ENGLISH)])
def test_the_prompt_has_the_given_language_or_the_likeliest(given, language):
    logits, ids, hearing = torch.zeros(1, SIZE), [START], Hearing(given)
    logits[0, [3, NO_SPEECH, FRENCH]] = torch.tensor([20.0, 20, 5])
    for _ in range(4):
        ids.append(int(ruled(logits, ids, hearing, timestamps=False).argmax()))
    assert ids == [START, language, TASK, NO_TIMESTAMPS, 3]
    assert hearing.no_speech_probability == pytest.approx(0.5)


@pytest.mark.parametrize(("text", "loops"), [([9, 8] + [1, 2, 3] * 18, True), ([1, 2, 3] * 18 + [9, 8], False)])
def test_a_text_that_ends_in_a_loop_is_ended(text, loops):
    hearing, logits = Hearing(None), -torch.arange(SIZE).float()[None]
    best = ruled(logits, [START, ENGLISH, TASK, NO_TIMESTAMPS, *text], hearing, timestamps=False).argmax()
    assert (best == END, hearing.looped) == (loops, loops)


@pytest.mark.parametrize("length", [1, 64, 101])
def test_the_encoders_kernel_attends_as_torch_does(length, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    query, key, value = torch.randn(2, length, 3, 3, 64, generator=torch.Generator().manual_seed(0)).permute(
        2, 0, 3, 1, 4
    )
    ours = cpu_attention.attend_densely(query, key, value, None, False, scale=0.5)
    torch.testing.assert_close(ours, scaled_dot_product_attention(query, key, value, scale=0.5), atol=2e-5, rtol=0)


def test_attention_to_the_states_equals_attention_to_their_keys_and_values():
    torch.manual_seed(0)
    saved = {"k.weight": torch.randn(384, 384) / 20, "v.weight": torch.randn(384, 384) / 20, "v": torch.randn(384)}
    described = SimpleNamespace(projections="qkv", heads=6, head_size=64)
    attend = cpu_attention.StateAttention(described, SimpleNamespace(read=saved.get, bias=saved.get))
    states, query = torch.randn(99, 400)[:, :384], torch.randn(3, 6, 64)
    slots, visible = torch.randperm(99)[:90].view(2, 45).int(), torch.tensor([[45], [7]]).int()
    ours = attend(query, states, Lookup(torch.tensor([[2], [0]]).int(), slots, visible), 0.2)
    for row, seen in ((2, states[slots[0]]), (0, states[slots[1, :7]])):
        key, value = linear(seen, saved["k.weight"]), linear(seen, saved["v.weight"], saved["v"])
        by_head = (x.view(-1, 6, 64).transpose(0, 1) for x in (query[row], key, value))
        torch.testing.assert_close(
            ours[row], scaled_dot_product_attention(*by_head, scale=0.2)[:, 0], atol=2e-5, rtol=0
        )
