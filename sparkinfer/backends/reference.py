"""The source model at float32 on a CPU: what every export and engine is checked against."""

from dataclasses import replace

import numpy as np

from sparkinfer.backends.base import Backend, Placement, Request, Setup, Unsupported
from sparkinfer.backends.packed.architectures import check_architecture
from sparkinfer.backends.packed.backend import Packed
from sparkinfer.backends.transformers.backend import Transformers
from sparkinfer.sequences import Array, Batch


def exact_backend(setup: Setup) -> tuple[Backend, Setup]:
    """The backend, and its setup, that runs the source model exactly and needs no GPU."""
    backend: Backend = Packed()
    try:
        check_architecture(setup.model.spec)
    except Unsupported:
        backend = Transformers()
    return backend, replace(
        setup, precision="float32", placement=Placement(None, setup.placement.threads), built_for=None
    )


def reference_outputs(setup: Setup, batch: Batch, request: Request) -> Array:
    backend, setup = exact_backend(setup)
    model = backend.load(setup)
    return np.concatenate([model.start(batch.take(np.array([row])), request)() for row in range(len(batch))])
