"""Holds the stand-ins to the real bindings.

The stand-ins have only what sparkinfer uses, and check each call against their annotations. So if each of
their names and signatures is a real one, every call that sparkinfer makes is too.
"""

import enum
import inspect
import itertools
import re
import typing

import pytest
from cuda.bindings import runtime as real_runtime

from sparkinfer.backends.tensorrt import cuda, library
from sparkinfer.backends.tensorrt.engine import Engine
from sparkinfer.errors import DeviceError
from tests.tensorrt import double
from tests.tensorrt.graphs import WIDE, batch, encoder, engine_file

RTX_ONLY = re.compile(
    r"IRuntime(Config|Cache)|runtime_config|ComputeCapability|compute_capabilit|KernelSpecialization"
    r"|REQUIRE_USER_ALLOCATION|is_stream_capturable"
)
# The names under which pybind11's signatures take each Python type.
ACCEPTS = {
    "int": {"int", "SupportsInt"},
    "bytes": {"buffer", "Buffer"},
    "tuple": {"tuple", "Dims"},
    "ILogger": {"ILogger", "capsule", "CapsuleType"},  # A `void *` takes any bound object.
}


def public(owner):
    return {name: value for name, value in vars(owner).items() if name == "__init__" or name[0] != "_"}


def overloads(function):
    """Each signature in a pybind11 docstring, as a list of (the words of the type, has a default)."""
    for text in re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\) -> ", function.__doc__, re.MULTILINE):
        parameters = [part for part in re.split(r", (?=\w+: )", text) if part and not part.startswith("self")]
        yield [(set(re.findall(r"\w+", part.split(": ", 1)[1])), " = " in part) for part in parameters]


def takes(overload, kinds):
    return (
        len(kinds) <= len(overload)
        and all(
            words & ACCEPTS.get(kind.__name__, {kind.__name__})
            for (words, _), kind in zip(overload, kinds, strict=False)
        )
        and all(optional for _, optional in overload[len(kinds) :])
    )


def differences(ours, real, is_rtx, prefix=""):
    """Yields (name, problem or None) for each name of a stand-in module or class."""
    members = ours.__members__ if isinstance(ours, enum.EnumMeta) else public(ours)
    for name, value in members.items():
        path = prefix + name
        is_checked = hasattr(value, "__wrapped__")
        if inspect.ismodule(ours):
            is_api = inspect.isclass(value) and value.__module__.startswith("tensorrt")
            if not (is_api or is_checked or name == "nptype"):
                continue
        if (name == "__init__" and not is_checked) or (not is_rtx and RTX_ONLY.search(path)):
            continue
        if not hasattr(real, name):
            yield path, "is missing"
        elif inspect.isclass(value):
            yield from differences(value, getattr(real, name), is_rtx, f"{path}.")
        elif is_checked:
            parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
            choices = [typing.get_args(p.annotation) or [p.annotation] for p in parameters]
            for kinds in itertools.product(*choices):
                if is_rtx or not RTX_ONLY.search(str(kinds)):
                    fits = any(takes(overload, kinds) for overload in overloads(getattr(real, name)))
                    yield path, None if fits else f"does not take {kinds}"
        else:
            yield path, "is not checked" if inspect.isfunction(value) and prefix else None


def test_every_tensorrt_name_and_argument_list_is_real():
    real = library.load()
    with double.installed() as ours:
        checked = list(differences(ours.tensorrt, real.api, real.is_rtx))
    assert [(name, problem) for name, problem in checked if problem] == []
    assert {"IExecutionContext.execute_async_v3", "BuilderFlag.TF32", "Runtime.__init__"} <= dict(checked).keys()


def test_every_cuda_name_value_and_parameter_is_real(simulated):
    names = {name: value for name, value in public(simulated.runtime).items() if name.startswith("cuda")}
    assert "cudaMemcpyAsync" in names
    for name, ours in names.items():
        real = getattr(real_runtime, name)
        if isinstance(ours, int):
            assert real == ours
        elif isinstance(ours, enum.EnumMeta):
            assert all(getattr(real, member.name) == member.value for member in ours)
        elif inspect.isfunction(ours):
            assert list(inspect.signature(real).parameters) == list(inspect.signature(ours).parameters)
    assert isinstance(real_runtime.cudaDeviceProp().name, bytes)
    assert int(real_runtime.cudaStream_t(7)) == 7


def has_gpu():
    try:
        return bool(cuda.Gpu(0))
    except DeviceError:
        return False


@pytest.mark.skipif(has_gpu(), reason="A driver would act on the made-up addresses.")
def test_the_real_cuda_bindings_take_the_arguments_that_we_pass(tmp_path):
    with double.installed() as ours:
        engine = Engine(engine_file(encoder(tmp_path), WIDE), 0)
        for _ in range(5):
            engine.start(batch(1, 8))
        gpu = cuda.Gpu(0)
        assert gpu.name()
        with pytest.raises(MemoryError):
            cuda.DeviceBuffer(gpu, 1 << 46)
        engine.close()
    for name, function in public(ours.runtime).items():
        if name.startswith("cuda") and inspect.isfunction(function):
            arguments = [
                value if type(value) is int else getattr(real_runtime, type(value).__name__)(int(value))
                for value in ours.machine.last_arguments[name]
            ]
            # The bindings convert the arguments, raising if they cannot, and only then miss the driver.
            try:
                status, *values = getattr(real_runtime, name)(*arguments)
            except RuntimeError as error:
                assert re.search(r'"cu\w+" not found|libcuda\b', str(error))  # How release 12.8 misses it.
                continue
            assert isinstance(status, real_runtime.cudaError_t)
            assert len(values) == function.values, name
