"""What depends on the kind of GPU, on simulated ones and on torch's fake tensors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from sparkinfer import DeviceError
from sparkinfer.backends import registry
from sparkinfer.backends.base import Placement, Request
from sparkinfer.backends.packed.layers import attention_kernels as attention
from sparkinfer.backends.packed.layers import segments
from sparkinfer.backends.packed.layers.linear import FusedGeluLinear, Linear, fastest_linear
from sparkinfer.runner.job import plan
from sparkinfer.tasks.classification import Classification
from sparkinfer.tasks.translation import Translation
from tests import simulated_cuda
from tests.helpers import assert_same_labels, run
from tests.simulated_cuda import A100, T4, runtimes
from tests.tiny import SENTENCES

GPU = torch.device("cuda:0")
PLAIN = attention.Pattern(0.1)


def load(task, model, options, share=1.0):
    job = plan(task, model, options)
    return registry.load(registry.BACKENDS[job.backend], job.setup(job.task(), Placement(0, share=share)))


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "expected"),
    [
        (A100, torch.float16, 64, attention.fastest),
        (A100, torch.bfloat16, 256, attention.fastest),
        (A100, torch.float16, 264, attention.memory_efficient),
        (A100, torch.float32, 64, attention.memory_efficient),
        (A100, torch.float16, 26, attention.by_length),
        (T4, torch.float16, 64, attention.memory_efficient),
        (T4, torch.float32, 32, attention.memory_efficient),
        (T4, torch.bfloat16, 64, attention.by_length),
    ],
)
def test_attention_suits_the_gpu_and_no_unsuitable_kernel_is_tried(capability, dtype, head_size, expected, caplog):
    with simulated_cuda.installed(capability):
        assert attention.choose_kernel(GPU, dtype, head_size, False, PLAIN) is expected
    assert not caplog.messages


@pytest.mark.parametrize(("length", "expected"), [(64, "memory_efficient"), (65, "flash")])
def test_flash_attention_is_for_batches_of_long_sequences(monkeypatch, length, expected):
    for name in ("flash", "memory_efficient"):
        monkeypatch.setattr(attention, name, lambda *_, name=name: name)
    tokens, layout = torch.empty(3 * length, 2, 8), attention.Layout(torch.arange(4) * length, length, [length] * 3)
    assert attention.fastest(tokens, tokens, tokens, layout, PLAIN, False) == expected


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float16, FusedGeluLinear), (torch.bfloat16, FusedGeluLinear), (torch.float32, Linear)],
)
def test_gelu_is_fused_only_at_half_precision(dtype, expected):
    with simulated_cuda.installed():
        assert fastest_linear(GPU, dtype) is expected


def test_a_full_gpu_does_not_count_against_an_operator(caplog):
    with simulated_cuda.installed(), pytest.raises(torch.OutOfMemoryError):
        torch.cuda.set_per_process_memory_fraction(0.0)
        fastest_linear(GPU, torch.float16)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("capability", "asked", "encodes_in", "generates_in"),
    [
        (A100, "auto", "float16", "float32"),
        (A100, "fast", "float16", "bfloat16"),
        (T4, "fast", "float16", "float16"),
        (T4, "bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_precision_suits_the_gpu_and_the_model(encoder, translator, capability, asked, encodes_in, generates_in):
    options = {"precision": asked, "backend": "torch"}
    with simulated_cuda.installed(capability):
        assert load(Classification, encoder("bert", "sequence"), options).precision == encodes_in
        assert load(Translation, translator("marian"), options).precision == generates_in


@pytest.mark.parametrize("backend", ["torch", "transformers"])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_the_second_gpu_of_a_t4_machine_gives_the_answers(encoder, backend, batch_size):
    model, options = encoder("bert", "sequence"), {"backend": backend, "batch_size": batch_size}
    with simulated_cuda.installed(T4) as machine:
        ours = run(Classification, model, SENTENCES, options=options, gpu=1)
        assert set(machine.places.values()) == {torch.device("cuda:1")}
    assert_same_labels(ours, run(Classification, model, SENTENCES), 1e-2)


@pytest.mark.parametrize(("backend", "bytes_a_token", "most"), [("torch", 1024, 65536), ("transformers", 4096, 32768)])
def test_a_batch_takes_half_of_the_tasks_share_of_the_free_memory(encoder, backend, bytes_a_token, most):
    model = encoder("bert", "sequence")
    for memory, share in [(8 << 20, 1.0), (8 << 20, 0.25), (16 << 30, 1.0)]:
        with simulated_cuda.installed(memory=memory) as machine:
            loaded = load(Classification, model, {"backend": backend}, share)
            free = memory - machine.allocated()
            assert free < memory
            assert loaded.limits(Request(64)).tokens == min(free * share / 2 // bytes_a_token, most)


def test_a_torch_without_cuda_is_a_clear_error(encoder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="Install a CUDA build"):
        load(Classification, encoder("bert", "sequence"), {})


def test_onnx_runtime_may_not_take_the_cpu_in_silence(encoder, monkeypatch):
    runtimes.give_onnxruntime_a_gpu(monkeypatch, starts=False)
    with pytest.raises(DeviceError, match="has its GPU build, but cannot start CUDA: the CUDA or cuDNN libraries"):
        load(Classification, encoder("bert", "sequence"), {"backend": "onnx"})


def test_onnx_runtimes_cpu_build_is_named_as_the_cause(encoder, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="The `onnxruntime` package runs only on a CPU"):
        load(Classification, encoder("bert", "sequence"), {"backend": "onnx"})


def on_gpu(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=GPU)


@pytest.mark.parametrize("pattern", [PLAIN, attention.Pattern(0.1, causal=True, reach=4)])
@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (attention.flash, torch.float16),
        (attention.flash, torch.bfloat16),
        (attention.memory_efficient, torch.float16),
        (attention.memory_efficient, torch.float32),
    ],
)
def test_torch_takes_our_arguments_to_its_attention_kernels(kernel, dtype, first_only, pattern):
    with FakeTensorMode():
        query, key, value = on_gpu(50, 3, 4, 16, dtype=dtype).unbind(1)
        query = on_gpu(3, 4, 16, dtype=dtype) if first_only else query
        attended = kernel(
            query, key, value, attention.Layout(on_gpu(4, dtype=torch.int32), 30, []), pattern, first_only
        )
    assert (attended.shape, attended.dtype, attended.device) == (query.shape, dtype, GPU)


def test_torch_takes_our_arguments_to_its_fused_product():
    with FakeTensorMode():
        weight, bias, x = (on_gpu(*shape, dtype=torch.float16) for shape in [(48, 32), (48,), (50, 32)])
        product = FusedGeluLinear(weight, bias, "gelu")(x)
    assert (product.shape, product.dtype, product.device) == ((50, 48), torch.float16, GPU)


@pytest.mark.parametrize("how", ["sum", "max"])
def test_torch_takes_our_arguments_to_its_segment_reduction(how):
    with FakeTensorMode():
        reduced = segments.by_segment(on_gpu(50, 32, dtype=torch.float32), how, on_gpu(4, dtype=torch.int32))
    assert (reduced.shape, reduced.dtype, reduced.device) == ((3, 32), torch.float32, GPU)
