"""The simulated GPU is evidence only if it catches the mistakes that hardware punishes."""

import pytest
import torch

from tests import simulated_cuda


@pytest.fixture(autouse=True)
def _simulated():
    with simulated_cuda.installed():
        yield


def test_devices_cannot_be_mixed():
    x = torch.ones(2).cuda()
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(TypeError, match="numpy"):
        (x * 2).numpy()


def test_a_download_arrives_only_with_an_event_recorded_after_it():
    stream = torch.cuda.current_stream()
    early = stream.record_event()
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    early.synchronize()
    assert host.isnan().all()
    stream.record_event().synchronize()
    assert host.tolist() == [1, 1]


def test_an_upload_from_memory_that_is_not_pinned_waits():
    torch.cuda.set_sync_debug_mode("error")
    assert torch.ones(2).pin_memory().to("cuda", non_blocking=True).is_cuda
    with pytest.raises(RuntimeError, match="synchronizing"):
        torch.ones(2).to("cuda", non_blocking=True)


def test_a_graph_computes_only_on_replay_and_freezes_python_values():
    x, factor, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * factor
    assert y.isnan().all()
    factor = 100
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]
