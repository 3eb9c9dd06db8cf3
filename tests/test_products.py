"""The linear products: how they are chosen, and that any transformers model gets them."""

import gc
import logging
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from sparkinfer.backends import cpu, sharing
from sparkinfer.backends.base import Placement
from sparkinfer.backends.packed.layers import linear
from sparkinfer.backends.packed.layers.arithmetic import Arithmetic
from sparkinfer.backends.packed.layers.int8 import int8_works
from sparkinfer.backends.packed.layers.weights import Weights
from sparkinfer.backends.transformers import products
from sparkinfer.runner import loaded
from sparkinfer.runner.job import plan
from sparkinfer.runner.runner import Runner
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.embedding import Embedding
from sparkinfer.tasks.generation import Generation
from sparkinfer.tasks.pipeline import Pipeline
from sparkinfer.tasks.translation import Translation
from tests import tiny
from tests.helpers import assert_same_labels, generate, pipeline, run, runner, unload_all
from tests.tiny import SENTENCES

pytestmark = pytest.mark.skipif(not cpu.has_avx2(), reason="oneDNN's products are taken on x86 only.")
CPU = torch.device("cpu")
GENERAL = {"backend": "transformers"}
WIDE = {"hidden_size": 64, "intermediate_size": 64}
DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True, "position_buckets": 16}


@pytest.fixture(autouse=True)
def _fresh():
    unload_all()
    gc.freeze()  # Closing a model collects garbage, which would otherwise take most of a test's time.
    yield
    unload_all()
    gc.unfreeze()


@pytest.fixture
def calls(monkeypatch):
    """Counts the general path's fast products by their class, and takes them however small the layer."""
    counted, product = Counter(), Weights.product

    def counting(*arguments):
        made = product(*arguments)
        return lambda x: counted.update([type(made).__name__]) or made(x)

    monkeypatch.setattr(Weights, "product", counting)
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    return counted


@pytest.fixture(params=["PrepackedLinear", "OneDnnLinear"])
def kind(request, monkeypatch):
    """The float32 product for private weights, and that for shared ones."""
    if request.param == "OneDnnLinear":
        monkeypatch.setattr(sharing, "PRIVATE_SHARE", 0)
    return request.param


@pytest.mark.parametrize("newer_torch", [True, False])
def test_capabilities_are_what_onednn_is_left_with(monkeypatch, newer_torch):
    for name in ("avx2", "vnni", "avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda: not newer_torch, raising=False)
    everything = dict.fromkeys(["avx2", "avx512_vnni", "avx512_bf16", "amx_tile"], True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: everything, raising=False)
    if not newer_torch:
        monkeypatch.delattr(torch.cpu, "get_capabilities")
    for count, level in enumerate(["AVX", "avx2", "AVX512_CORE_VNNI", "AVX512_CORE_BF16", "DEFAULT"]):
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", level)
        assert [cpu.has_avx2(), cpu.has_int8(), cpu.has_bfloat16(), cpu.has_amx()] == [i < count for i in range(4)]


def test_an_operator_that_answers_wrongly_is_not_used(monkeypatch, caplog):
    class Wrong(linear.PrepackedLinear):
        def add_to(self, residual, x):
            return residual

    monkeypatch.setattr(linear, "PrepackedLinear", Wrong)
    assert linear.fastest_linear(CPU, torch.float32) is linear.Linear
    assert "it gave a wrong answer" in caplog.text


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_the_choice_is_logged_and_a_retry_gives_the_same_numbers(encoder, caplog, backend):
    caplog.set_level(logging.INFO, "sparkinfer")
    model, options = encoder("bert", "sequence", **WIDE), {"backend": backend}
    first = run(Classification, model, SENTENCES, options=options)
    assert "float32, with oneDNN's products on private weights" in caplog.text
    unload_all()
    assert run(Classification, model, SENTENCES, options=options) == first


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02), ("int8", 0.03)])
def test_weights_make_products_of_any_stored_layer(tmp_path, precision, tolerance, shared):
    if precision == "int8" and not int8_works():
        pytest.skip("This processor has no VNNI.")
    folder = tiny.encoder(tmp_path, "gpt2", "causal", hidden_size=64, n_inner=48)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16()
    network.save_pretrained(folder)
    model = runner(Generation, folder, GENERAL).task.model
    weights, layer = Weights(model, Arithmetic(CPU, precision, shared, not shared)), network.float().transformer.h[0]
    x, name = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)), "transformer.h.0."

    def check(ours, exact):
        assert (ours.float() - exact).norm() < tolerance * exact.norm()

    with torch.inference_mode():
        joined = weights.linear(name + "attn.c_attn", name + "mlp.c_fc", activation="silu", transposed=True)
        check(joined(weights.place(x)), nn.functional.silu(torch.cat([layer.attn.c_attn(x), layer.mlp.c_fc(x)], 1)))
        # 48 channels cannot be rotated, so this layer stays in floating point.
        narrow, inner = weights.residual_linear(name + "mlp.c_proj", transposed=True), x[:, :48].contiguous()
        check(narrow.add_to(weights.place(x.clone()), weights.place(inner)), x + inner @ layer.mlp.c_proj.weight)
        table = weights.table("transformer.wte.weight")
        check(weights.product("words", table, None)(weights.place(x)), network.lm_head(x))


@pytest.mark.versions
@pytest.mark.parametrize(("family", "config"), [("deberta-v2", DEBERTA), ("gpt2", {}), ("albert", {})])
def test_any_encoder_gets_the_products_and_keeps_its_answers(encoder, calls, kind, family, config):
    model = encoder(family, "sequence", **config)
    ours = run(Classification, model, SENTENCES, options=GENERAL)
    assert_same_labels(ours, pipeline("text-classification", model)(SENTENCES))
    assert set(calls) == {kind}


@pytest.mark.versions
def test_a_generator_that_reads_and_ties_its_weights_keeps_its_text(translator, calls, kind):
    model, options = translator("t5"), GENERAL | {"num_beams": 2}
    ours = run(Translation, model, SENTENCES[:2], options=options, source_lang="en", target_lang="de")
    assert ours == generate(model, [f"en to de: {text}" for text in SENTENCES[:2]], num_beams=2)
    assert set(calls) == {kind}


@pytest.mark.versions
def test_a_pipeline_gets_the_products(encoder, calls, kind):
    model = encoder("bert", "embedding")
    (ours,) = Runner(plan(Pipeline, model, {}, task="feature-extraction"), Placement()).run(SENTENCES[:1]).to_pylist()
    np.testing.assert_allclose(ours, pipeline("feature-extraction", model)(SENTENCES[0]), atol=1e-4)
    assert set(calls) == {kind}


def test_fast_takes_int8_on_the_general_path_but_for_the_head_and_for_close_calls(encoder, calls, monkeypatch):
    if not int8_works():
        pytest.skip("This processor has no VNNI.")
    monkeypatch.setattr(cpu, "has_bfloat16", bool)
    monkeypatch.setattr(cpu, "has_amx", bool)
    model = encoder("deberta-v2", "sequence", pooler_hidden_size=64, **WIDE, **DEBERTA)
    ours = runner(Classification, model, GENERAL | {"precision": "fast"})
    rows = ours.run(SENTENCES).to_pylist()
    quick = next(model for model in loaded._loaded.values() if model.precision == "int8")
    exact = pipeline("text-classification", model)(SENTENCES)
    assert_same_labels(rows, exact, 0.03)
    assert calls["PrepackedInt8Linear"] > calls["PrepackedLinear"] > 0
    assert max(abs(a["score"] - b["score"]) for a, b in zip(rows, exact, strict=True)) > 1e-4
    quick.close_call_margin = 100
    assert_same_labels(ours.run(SENTENCES).to_pylist(), exact)


@pytest.mark.skipif(not cpu.has_bfloat16(), reason="This processor has no bfloat16.")
def test_fast_vectors_on_the_general_path_take_bfloat16(encoder, calls):
    model = encoder("albert", "embedding")
    ours, exact = (np.array(run(Embedding, model, SENTENCES, options=GENERAL | o)) for o in ({"precision": "fast"}, {}))
    assert [model.precision for model in loaded._loaded.values()] == ["bfloat16", "float32"]
    assert 0 < np.linalg.norm(ours - exact) < 0.03 * np.linalg.norm(exact)


def test_a_model_may_be_loaded_inside_the_callers_inference_mode(encoder, calls):
    model = encoder("albert", "sequence")
    with torch.inference_mode():
        ours = run(Classification, model, SENTENCES, options=GENERAL)
    assert_same_labels(ours, pipeline("text-classification", model)(SENTENCES))
    assert calls


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Unusual(nn.Module):
    """What remote code does with linear layers."""

    def __init__(self):
        super().__init__()
        self.plain, self.rescaled, self.own = nn.Linear(8, 8, bias=False), nn.Linear(8, 8), Doubling(8, 8)
        self.computed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        self.rescaled.weight.mul_(0.5)
        x = self.computed(self.own(self.rescaled(self.plain(x.transpose(0, 1)) @ self.plain.weight)))
        return self.attention(x, x, x)[0], self.plain(x[:0])


@torch.no_grad()
def test_layers_that_do_more_than_a_product_are_left_alone(encoder, calls):
    ours, theirs, x = Unusual(), Unusual(), torch.randn(7, 3, 8)
    theirs.load_state_dict(ours.state_dict())
    model = runner(Classification, encoder("bert", "sequence")).task.model
    products.use_fast_products(ours, model, Arithmetic(CPU, "float32", prepacked=True))
    for _ in range(2):
        torch.testing.assert_close(ours(x), theirs(x))
    assert calls == {"PrepackedLinear": 2}


def test_few_counts_of_rows_reach_onednn_and_little_is_padding():
    counts = {rows: products.rounded_up(rows) for rows in range(1, 2049)}
    assert len(set(counts.values())) < 120
    assert all(rows <= count <= rows + max(rows / 16, 3) for rows, count in counts.items())
