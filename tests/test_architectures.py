"""Each architecture of the packed encoder, against transformers on tiny models."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkinfer.backends import registry
from sparkinfer.backends.base import Placement, Request
from sparkinfer.runner.job import plan
from sparkinfer.sequences import Sequences
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.ner import Ner
from sparkinfer.tasks.question_answering import QuestionAnswering
from tests import tiny

pytestmark = pytest.mark.versions

TASKS = {"sequence": Classification, "token": Ner, "span": QuestionAnswering, "embedding": Embedding}
LONG = {"max_position_embeddings": 302}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
CASES = [
    *((family, head, LONG) for family in ("mpnet", "modernbert", "deberta-v2", "electra") for head in TASKS),
    ("electra", "sequence", {"embedding_size": 32}),
    ("deberta-v2", "token", {**LONG, "max_relative_positions": 40, "norm_rel_ebd": "none"}),
    ("modernbert", "sequence", {"classifier_pooling": "mean", "classifier_activation": "silu", **BIASES}),
    ("modernbert", "sequence", {"num_hidden_layers": 4}),  # Its last layer is global.
    ("bart", "sequence", {}),
    ("bart", "sequence", {"scale_embedding": True, "activation_function": "relu"}),
    *((family, head, {}) for family in ("llama", "qwen3") for head in ("sequence", "embedding")),
    ("llama", "token", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    ("llama", "sequence", {"pad_token_id": None, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ("mistral", "sequence", {**LONG, "sliding_window": 9}),
    ("qwen2", "embedding", {}),
    ("gemma", "embedding", {}),
]


def load(task, folder, **options):
    job = plan(task, folder, options)
    assert job.backend == "packed", job.backend_reason
    return registry.load(registry.BACKENDS[job.backend], job.setup(job.task(), Placement()))


@torch.inference_mode()
def reference(network, head, ids):
    outputs = network(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=torch.long))
    if head == "span":
        return torch.stack(outputs[:2], dim=-1)[0]
    if head == "embedding":
        return outputs[0].mean(1)
    return outputs[0][0] if head == "token" else outputs[0]


@pytest.mark.parametrize(("family", "head", "config"), CASES)
def test_packed_sequences_of_any_lengths_give_what_transformers_gives_for_each(encoder, family, head, config):
    if family not in transformers.CONFIG_MAPPING or (family, head, transformers.__version__[:4]) == (
        "modernbert",
        "span",
        "4.50",
    ):
        pytest.skip("this transformers lacks the model")
    folder = encoder(family, head, **config)
    ours, network = load(TASKS[head], folder), tiny.HEADS[head].from_pretrained(folder)
    longest = network.config.max_position_embeddings - 2

    @settings(max_examples=4)
    @given(st.lists(st.integers(1, 40), max_size=6), st.integers(0, 9))
    def check(lengths, seed):
        random = np.random.default_rng(seed)
        rows = [random.integers(4, 100, n).tolist() for n in sorted([longest, 1, 9, 9, *lengths], reverse=True)]
        rows[0][5] = 1  # Padding, for most.
        for row in rows[:-1:2]:
            row[-2:] = 1, 1
        if family == "bart":
            rows = [[*row[:-1], network.config.eos_token_id] for row in rows]
        expected = torch.cat([reference(network, head, row) for row in rows])
        np.testing.assert_allclose(ours.start(Sequences.of(rows), Request(longest))(), expected, atol=2e-5)

    check()


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "deberta-v2", "bart", "llama"])
def test_bfloat16_stays_near_float32(encoder, family):
    folder = encoder(family, "sequence", **({} if family in ("bart", "llama") else LONG))
    batch = Sequences.of([[*range(4, 4 + length), 2] for length in (60, 20, 20, 3)])
    exact, narrow = (
        load(Classification, folder, precision=precision).start(batch, Request(64))()
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.linalg.norm(narrow - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("family", "head", "config", "reason"),
    [
        ("ernie", "sequence", {}, "does not know the ernie architecture"),
        ("bert", "sequence", {"hidden_act": "mish"}, "lacks the activation mish"),
        ("deberta-v2", "sequence", {"conv_kernel_size": 3}, "cannot honour conv_kernel_size"),
        ("deberta-v2", "sequence", {"share_att_key": False}, "its version 3"),
        ("llama", "embedding", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rotary positions (dynamic)"),
        ("qwen2", "embedding", {"use_sliding_window": True}, "use_sliding_window"),
        ("bart", "span", {}, "does not run bart for this task"),
    ],
)
def test_what_a_blueprint_cannot_express_takes_the_general_path_with_its_reason(encoder, family, head, config, reason):
    info = plan(TASKS[head], encoder(family, head, **config), {}).info()
    assert info["backend"] == "transformers"
    assert reason in info["backend_reason"]
