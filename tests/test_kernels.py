"""The compiled kernels, against their definitions in torch."""

import os
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import rms_norm

import sparkinfer
from sparkinfer.backends import cpu
from sparkinfer.backends.packed.decoder.cpu_operations import CpuOperations
from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.kernels import compiling, rows
from sparkinfer.backends.packed.layers import int8, norms
from sparkinfer.backends.packed.layers.attention_kernels import Layout, Pattern, by_length
from sparkinfer.backends.packed.layers.patch_attention import among_patches
from sparkinfer.backends.packed.layers.positions import BucketedBias

SEEDS = st.integers(0, 999)


@pytest.fixture(scope="module")
def compiled():
    return CpuOperations()


@pytest.mark.parametrize(("size", "stored"), [(32, torch.float32), (12, torch.float32), (32, torch.bfloat16)])
@given(
    groups=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 40)), min_size=1, max_size=5),
    heads=st.sampled_from([(3, 3), (6, 2), (4, 1)]),
    reach=st.none() | st.integers(0, 20),
    biased=st.booleans(),
    prompts=st.booleans(),
    seed=SEEDS,
)
def test_attention(compiled, size, stored, groups, heads, reach, biased, prompts, seed):
    torch.manual_seed(seed)
    members, lengths = torch.tensor(groups).T
    query, (keys, values) = (
        torch.randn(members.sum(), heads[0], size) * 3,
        torch.randn(2, 50, heads[1], size).to(stored),
    )
    numbers = torch.arange(members.max()).minimum(members[:, None] - 1)
    queries, visible = (members.cumsum(0) - members)[:, None] + numbers, lengths[:, None] + numbers * prompts
    slots = torch.randint(50, (len(groups), visible.max()))
    lookup = Lookup(*(x.int().contiguous() for x in (queries, slots, visible)))
    bias = None
    if biased and heads[0] == heads[1]:
        bias = object.__new__(BucketedBias)
        bias.by_distance_behind = torch.randn(9, heads[0])
    ours, expected = torch.full((2, *query.shape), torch.nan)
    for operations, out in ((compiled, ours), (Operations(), expected)):
        operations.attend(query, keys, values, lookup, Pattern(0.4, True, reach, bias), out)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@given(st.sampled_from([1, 7, 271, 272, 273, 3000]), st.integers(1, 200), st.sampled_from([0, 0.5, 0.999]), SEEDS)
def test_top_k_and_the_softmaxs_sum(compiled, width, count, banned, seed):
    torch.manual_seed(seed)
    scores = torch.randn(3, width) * 20 - torch.tensor([[0], [300], [-300]])
    scores[0] = scores[0].round()  # With ties.
    scores[:, 1:][torch.rand(3, width - 1) < banned] = -torch.inf
    best, ids = compiled.top_k(scores, min(count, width))
    assert torch.equal(best, Operations().top_k(scores, min(count, width))[0])
    for row, row_best, row_ids in zip(scores, best, ids, strict=True):
        found = row_ids[row_best.isfinite()]
        assert torch.equal(row[found], row_best[: len(found)]) and len(found.unique()) == len(found)
    torch.testing.assert_close(compiled.log_sum_exp(scores), Operations().log_sum_exp(scores))


@settings(max_examples=10)
@given(st.integers(1, 70), SEEDS)
def test_products_with_chosen_rows(compiled, width, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(30, width), torch.randint(30, (4, 5)), torch.randn(4, width)
    torch.testing.assert_close(compiled.dot_rows(*inputs), Operations().dot_rows(*inputs))


@given(st.sampled_from([(3, 7), (2, 3, 64), (1, 515)]), SEEDS)
def test_the_root_mean_square_norm(shape, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(shape) * 100, torch.randn(shape[-1])
    torch.testing.assert_close(norms._rms_norm(x, weight, 0.1), rms_norm(x, weight.shape, weight, 0.1))


@given(st.sampled_from([int8.BLOCK, int8.SMALL_BLOCK]), st.integers(1, 5), SEEDS)
def test_rotating_and_rounding(block, blocks, seed):
    torch.manual_seed(seed)
    weight = torch.randn(4, blocks * block) * torch.tensor([[1e-6], [1], [1e6], [0]])
    hadamard = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (block.bit_length() - 1))
    integers, scales, factors = int8.quantize(weight, block)
    rotated = ((weight / factors / block).view(-1, block) @ hadamard).view(weight.shape)
    torch.testing.assert_close(scales, rotated.abs().amax(1) / 127, atol=1e-29, rtol=1e-5)
    assert (integers.T - rotated / scales[:, None]).abs().max() <= 0.501


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_has_a_scale_that_is_not(broken):
    x = torch.ones(3, 3 * int8.BLOCK)
    x[0, 5] = x[1, -1] = broken
    scales = int8._rotate_and_round(x, torch.ones(x.shape[1]), int8.BLOCK, 0)[1]
    assert scales.isfinite().flatten().tolist() == [False, False, True]


def test_a_later_application_compiles_nothing_though_its_code_is_in_another_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "code", "zip", Path(sparkinfer.__file__).parents[1], "sparkinfer")
    types = "f4[:, ::1], f4[::1], f4, u1[:, ::1], f4[:, ::1]"
    compiling.compiled(rows.rotate_and_round, types, BLOCK=64)
    code = (
        "from sparkinfer.backends.packed.kernels import compiling, rows;"
        f"stats = compiling.compiled(rows.rotate_and_round, {types!r}, BLOCK=64).stats;"
        "print('code.zip' in compiling.__file__, len(stats.cache_hits), len(stats.cache_misses))"
    )
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": archive})
    assert said == b"True 1 0\n"


@pytest.mark.skipif(not cpu.has_bfloat16(), reason="The kernel needs AVX-512's bfloat16 instruction.")
@pytest.mark.parametrize(("length", "size", "dtype"), [(197, 64, torch.float32), (50, 32, torch.bfloat16)])
def test_attention_among_patches_is_torchs(length, size, dtype):
    projected = torch.randn(2 * length, 3, 2, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    arguments = Layout(torch.arange(3) * length, length, [length] * 2), Pattern(0.2), False
    expected = by_length(*projected.float().unbind(1), *arguments)
    torch.testing.assert_close(among_patches(*projected.unbind(1), *arguments), expected.to(dtype), atol=0.03, rtol=0)


def test_the_fused_gelu_is_torchs():
    x, scales, bias = (
        torch.linspace(-30, 30, 640).view(10, 64),
        torch.linspace(0.5, 2, 10)[:, None],
        torch.arange(64) / 9,
    )
    expected = torch.nn.functional.gelu(x * scales + bias)
    torch.testing.assert_close(int8._scale_and_gelu(x, scales, bias), expected, atol=2e-4, rtol=0)
