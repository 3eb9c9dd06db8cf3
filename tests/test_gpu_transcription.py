"""A tiny Whisper, too narrow for the CPU's own kernels, on the CPU and on a simulated GPU."""

import pytest
import torch
import transformers

from sparkinfer.tasks.transcription import Transcription
from tests import simulated_cuda, tiny
from tests.helpers import run
from tests.recordings import encoded, spoken

SOUNDS = [spoken("spanish")[:16_000], spoken("english")[:9000]]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its folder, and its greedy texts. Like many a fine-tuned model, it lists no languages and names its own."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("whisper"),
        transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny"),
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    sizes = {"layers": 2, "attention_heads": 1, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=32, max_source_positions=50, max_target_positions=9, **sizes)
    network = tiny.randomize(transformers.WhisperForConditionalGeneration(config), 0.5).eval()
    network.generation_config = transformers.GenerationConfig(language="french")
    for part in (tokenizer, extractor, network):
        part.save_pretrained(folder)
    features = extractor(SOUNDS, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = ["<|startoftranscript|>", "<|fr|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(prompt)] * 2)
    while ids.shape[1] < 9:
        ids = torch.cat([ids, network(features, decoder_input_ids=ids).logits[:, -1:].argmax(2)], dim=1)
    return folder, [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def transcribe(folder, **arguments):
    return run(Transcription, folder, list(map(encoded, SOUNDS)), on="packed", **arguments)


def test_a_fine_tuned_model_writes_in_its_own_language_to_its_last_position(whisper):
    folder, texts = whisper
    rows = transcribe(folder, options={"on_error": "report"})
    assert [row["result"] for row in rows] == [{"text": text, "language": "fr"} for text in texts]
    assert all(texts) and all(row["truncated"] for row in rows)


def test_a_gpu_hears_what_a_cpu_does(whisper):
    expected = transcribe(whisper[0], timestamps=True)
    with simulated_cuda.installed():
        assert transcribe(whisper[0], timestamps=True, gpu=0) == expected
    assert expected[0]["segments"]
