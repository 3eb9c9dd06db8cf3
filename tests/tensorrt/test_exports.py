"""Each architecture's export gives the model's answers at other lengths than the traced one, and TensorRT reads it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

from sparkinfer import export_onnx
from sparkinfer.backends.onnx.encoder import MODEL_FILE
from sparkinfer.backends.tensorrt import library
from sparkinfer.runner.job import plan
from sparkinfer.tasks.embedding import Embedding
from tests.tiny import HEADS, SENTENCES, WINDOW

pytestmark = pytest.mark.versions

GEMMA = {"num_key_value_heads": 1, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 12}
MIXED_LAYERS = {"sliding_window_pattern": 2, "layer_types": ["sliding_attention", "full_attention"]}
CASES = [
    ("bart", "sequence", {}),
    ("qwen3", "embedding", {}),
    ("llama", "sequence", {}),
    ("gemma2", "embedding", GEMMA),
    ("gemma3_text", "embedding", GEMMA | MIXED_LAYERS | {"use_bidirectional_attention": True}),
    ("mpnet", "embedding", {}),
    ("modernbert", "token", {}),
    ("electra", "sequence", {}),
    ("deberta-v2", "sequence", {}),
]


def assert_tensorrt_reads(file):
    trt = library.load()
    builder = trt.api.Builder(trt.logger)
    network = builder.create_network(1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.api.OnnxParser(network, trt.logger)
    assert parser.parse_from_file(str(file)), [str(parser.get_error(i)) for i in range(parser.num_errors)]


@pytest.mark.parametrize(("family", "head", "config"), CASES, ids=[family for family, *_ in CASES])
def test_an_export_equals_its_model_and_tensorrt_reads_it(encoder, tmp_path, family, head, config):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {family}")
    model = encoder(family, head, **config)
    file = export_onnx(model, tmp_path / "m.onnx")
    assert "NonZero" not in {node.op_type for node in onnx.load(file).graph.node}
    assert_tensorrt_reads(file)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = HEADS[head].from_pretrained(model)
    session = onnxruntime.InferenceSession(file)
    # A batch that fills the window, one within any sliding window, and pairs, which have several end tokens.
    for texts in ([" ".join(SENTENCES), *SENTENCES[:2]], ["Good."], [SENTENCES[:2], SENTENCES[3:5]]):
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=WINDOW, return_tensors="np")
        (ours,) = session.run(None, dict(inputs))
        for row, length in enumerate(inputs["attention_mask"].sum(axis=1)):
            alone = {name: torch.from_numpy(values[row : row + 1, :length]) for name, values in inputs.items()}
            expected = network(**alone)[0][0].detach().numpy()
            if head == "embedding":
                expected = expected.mean(axis=0)
            np.testing.assert_allclose(ours[row, :length] if head == "token" else ours[row], expected, atol=1e-4)


@pytest.mark.parametrize(("precision", "kind"), [("auto", "FLOAT"), ("fast", "FLOAT"), ("bfloat16", "BFLOAT16")])
def test_gemma_is_exported_at_float32_unless_asked(encoder, precision, kind):
    job = plan(Embedding, encoder("gemma2", "embedding", **GEMMA), {"backend": "tensorrt", "precision": precision})
    file = job.files["onnx"].local() / MODEL_FILE
    kinds = {tensor.data_type for tensor in onnx.load(file).graph.initializer if len(tensor.dims) == 2}
    assert kinds == {getattr(onnx.TensorProto, kind)}
    assert_tensorrt_reads(file)
