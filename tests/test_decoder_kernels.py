"""The decoder's compiled loops, against their definitions in torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkinfer
from sparkinfer.backends.packed.decoder.cpu_operations import CpuOperations
from sparkinfer.backends.packed.decoder.operations import Lookup, Operations
from sparkinfer.backends.packed.layers.attention_kernels import Pattern
from sparkinfer.backends.packed.layers.positions import BucketedBias

SIZE = 16
SEEDS = st.integers(0, 999)


@pytest.fixture(scope="module")
def compiled():
    return CpuOperations(SIZE)


@given(
    groups=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 40)), min_size=1, max_size=5),
    heads=st.sampled_from([(3, 3), (6, 2), (4, 1)]),
    reach=st.none() | st.integers(0, 20),
    biased=st.booleans(),
    seed=SEEDS,
)
def test_attention(compiled, groups, heads, reach, biased, seed):
    torch.manual_seed(seed)
    members, lengths = torch.tensor(groups).T
    query, (keys, values) = torch.randn(members.sum(), heads[0], SIZE) * 3, torch.randn(2, 50, heads[1], SIZE)
    queries = (members.cumsum(0) - members)[:, None] + torch.arange(members.max()).minimum(members[:, None] - 1)
    slots = torch.randint(50, (len(groups), lengths.max()))
    lookup = Lookup(*(x.int().contiguous() for x in (queries, slots, lengths[:, None].expand_as(queries))))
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


def test_a_later_application_compiles_nothing_though_its_code_is_in_another_archive(compiled, tmp_path):
    archive = shutil.make_archive(tmp_path / "code", "zip", Path(sparkinfer.__file__).parents[1], "sparkinfer")
    code = (
        "from sparkinfer.backends.packed.decoder import compiling;"
        f"counts = {{(len(x.stats.cache_hits), len(x.stats.cache_misses)) for x in compiling.compiled_loops({SIZE})}};"
        "print('code.zip' in compiling.__file__, counts)"
    )
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": archive})
    assert said == b"True {(1, 0)}\n"
