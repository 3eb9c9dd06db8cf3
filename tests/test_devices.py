import subprocess
import sys
from types import SimpleNamespace

import pytest

from sparkinfer import DeviceError
from sparkinfer.spark import devices
from sparkinfer.spark.devices import local_indices, task_placement


@pytest.mark.parametrize(
    ("addresses", "visible", "expected"),
    [
        (["2"], None, [2]),
        (["2"], "0,1,2,3", [2]),
        (["5"], "4,5", [1]),
        (["1"], "1,2", [0]),
        (["3"], "0", [0]),
        (["1"], "GPU-a,GPU-b", [1]),
        (["GPU-b"], "GPU-a, GPU-b", [1]),
        (["6", "7"], "0,1", [0, 1]),
    ],
)
def test_addresses_follow_cudas_renumbering(addresses, visible, expected):
    assert local_indices(addresses, visible) == expected


@pytest.mark.parametrize(("addresses", "visible"), [(["5"], "0,1"), (["0"], ""), (["GPU-a"], None)])
def test_an_address_that_cuda_cannot_reach_is_an_error(addresses, visible):
    with pytest.raises(DeviceError, match="discovery script"):
        local_indices(addresses, visible)


@pytest.fixture
def task(monkeypatch):
    def enter(addresses):
        resources = {"gpu": SimpleNamespace(addresses=addresses)} if addresses else {}
        context = SimpleNamespace(cpus=lambda: 3, resources=lambda: resources, getLocalProperty=lambda _: "0.25")
        monkeypatch.setattr(devices.TaskContext, "get", lambda: context)

    monkeypatch.setattr(devices.os, "environ", {})
    monkeypatch.setattr(devices, "visible_gpus", lambda: 0)
    return enter


def test_a_device_number_counts_among_the_tasks_own_gpus(task, monkeypatch):
    monkeypatch.setattr(devices, "_torch_can_use_gpus", lambda: True)
    task(["2", "3"])
    assert [task_placement(device).gpu for device in ("auto", 0, 1, "cpu", -1)] == [2, 2, 3, None, None]
    assert (task_placement(0).threads, task_placement(0).share) == (3, 0.25)


def test_asking_for_a_gpu_where_there_is_none_is_an_error(task):
    task([])
    assert task_placement("auto").gpu is None
    with pytest.raises(DeviceError, match="this task has none"):
        task_placement(0)


def test_auto_warns_and_takes_the_cpu_when_its_gpu_has_no_driver(task, caplog):
    task(["1"])
    assert task_placement("auto").gpu is None
    assert "Running on the CPU" in caplog.text


def test_workers_with_no_assignment_spread_over_the_gpus():
    program = """
from types import SimpleNamespace
from sparkinfer.spark import devices
devices.visible_gpus = lambda: 2
devices.TaskContext.get = lambda: SimpleNamespace(cpus=lambda: 1, resources=dict)
print(devices.task_placement(0).gpu, flush=True)
input()
"""
    workers = [subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) for _ in range(2)]
    gpus = sorted(worker.stdout.readline().strip() for worker in workers)
    for worker in workers:
        worker.communicate("\n")
    assert gpus == ["0", "1"]
