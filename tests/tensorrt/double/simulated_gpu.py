"""The state that the two stand-ins share: GPUs, memory, streams, and faults that tests can switch on."""

import functools
import inspect
import itertools
from collections import Counter, deque

import numpy as np

# As a float this is NaN, and as an integer -1, so that memory nothing has written shows in results.
POISON = 0xFF


class Violation(AssertionError):
    """A use that the real libraries leave undefined: a crash, or wrong data."""


class Machine:
    def __init__(self):
        self.gpu_count = 2
        self.gpu_name = "Simulated GPU"
        self.memory_bytes = 16 << 30
        self.tensorrt_version = "11.0.0"
        self.rtx = False
        self.has_driver = True
        self.capture_fails = False
        self.enqueue_error = None  # What TensorRT logs as it refuses to run.
        self.crashed = False  # A kernel has faulted, so that every CUDA call fails.

        self.current_gpu = 0
        self.live = {}
        self.violations = []
        self.calls = Counter()
        self.last_arguments = {}
        self._numbers = itertools.count(1)

    def require(self, condition, message):
        if not condition:
            # Recorded too, as an exception that is raised in a destructor is lost.
            self.violations.append(message)
            raise Violation(message)

    def add(self, resource):
        # A number is never given twice, so a stale one is always caught. Each can serve as an address.
        number = next(self._numbers) << 36
        self.live[number] = resource
        return number

    def get(self, number, kind):
        resource = self.live.get(int(number))
        self.require(isinstance(resource, kind), f"Not a live {kind.__name__}")
        return resource

    def stream(self, number):
        stream = self.get(number, Stream)
        self.require(stream.gpu == self.current_gpu, "The stream is not on the current GPU")
        return stream

    def all(self, kind):
        return [resource for resource in self.live.values() if isinstance(resource, kind)]

    def memory(self, kind, address, size):
        """The `size` bytes at `address`, which must lie within one live allocation."""
        for block in self.all(kind):
            if block.address <= address and address + size <= block.address + block.bytes.size:
                return block.bytes[address - block.address :][:size]
        return self.require(False, f"{size} bytes are outside any live {kind.__name__}")

    def free_bytes(self):
        blocks = [block for block in self.all(DeviceMemory) if block.gpu == self.current_gpu]
        return self.memory_bytes - sum(block.bytes.size for block in blocks)


machine = Machine()


class DeviceMemory:
    def __init__(self, size):
        self.gpu = machine.current_gpu
        self.bytes = np.full(size, POISON, np.uint8)
        self.address = self.number = machine.add(self)


class PinnedMemory:
    def __init__(self, size):
        self.bytes = np.full(size, POISON, np.uint8)
        self.address = self.bytes.ctypes.data
        self.number = machine.add(self)


class Stream:
    def __init__(self):
        self.gpu = machine.current_gpu
        self.queue = deque()
        self.finished = 0
        self.capture = None
        self.capture_is_broken = False

    def put(self, work):
        (self.queue if self.capture is None else self.capture).append(work)

    def position(self):
        return self.finished + len(self.queue)

    def run_to(self, position):
        machine.require(self.capture is None, "Waiting on a stream that is being captured")
        while self.finished < position:
            self.finished += 1
            self.queue.popleft()()


def strict(function):
    """Take only positional arguments of the annotated types, and count the call.

    `test_bindings.py` holds the annotations to the signatures of the real bindings.
    """
    parameters = list(inspect.signature(function).parameters.values())
    name = function.__qualname__
    is_method = "." in name

    @functools.wraps(function)
    def checked(*arguments):
        for parameter, argument in zip(parameters, arguments, strict=False):
            if parameter.name != "self":
                machine.require(isinstance(argument, parameter.annotation), f"{name}: bad {parameter.name}")
        machine.calls[name] += 1
        if not is_method:
            machine.last_arguments[name] = arguments
        return function(*arguments)

    return checked
