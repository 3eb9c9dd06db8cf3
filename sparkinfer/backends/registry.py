"""The backends, in the order in which they are tried."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sparkinfer.backends.base import Backend, LoadedModel, Order, Setup, Unsupported
from sparkinfer.backends.ctranslate2.backend import CTranslate2
from sparkinfer.backends.onnx.backend import Onnx
from sparkinfer.backends.packed.backend import Packed
from sparkinfer.backends.static.backend import Static
from sparkinfer.backends.tensorrt.backend import TensorRT
from sparkinfer.backends.transformers.backend import Transformers
from sparkinfer.errors import DeviceError, OptionError
from sparkinfer.logs import warn_once
from sparkinfer.models.cache import Entry
from sparkinfer.options import Options

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Packed(), Static(), CTranslate2(), Transformers(), Onnx(), TensorRT())
}
_ON_TORCH = (Packed.name, Transformers.name)


class Choice(NamedTuple):
    backend: str
    files: dict[str, Entry]
    """What the backend needs besides the prepared model."""
    reason: str | None
    """Why the backends before it were passed over."""
    on_gpu: str | None
    """The backend that workers with a GPU try first, if another."""


def choose(order: Order) -> Choice:
    """The first backend that the options allow and that honours the whole order, prepared."""
    output = order.model.spec.output
    assert output is not None
    reasons: list[str] = []
    allowed = _allowed(order.options)
    for backend in allowed:
        if output in backend.outputs:
            try:
                files = backend.prepare(order)
            except Unsupported as reason:
                reasons.append(str(reason))
            else:
                return Choice(backend.name, files, "; ".join(reasons) or _unrivalled(backend, order), _on_gpu(order))
    because = "; ".join(reasons) or f"it is not used for {output.value} with this kind of model"
    name = allowed[0].name
    raise OptionError(f"The {name} backend cannot run this model as asked, because {because}. Pass backend='auto'.")


def load(backend: Backend, setup: Setup, stand_ins: Sequence[str] = ()) -> LoadedModel[Any]:
    """If the backend cannot start on this worker, the first of `stand_ins` that can takes its place."""
    try:
        return backend.load(setup)
    except DeviceError as error:
        others = [name for name in stand_ins if name != backend.name]
        if not (others and backend.may_give_way):
            raise
        warn_once(str(error), f"{error} Running the {others[0]} backend on {setup.placement.device} instead.")
    return load(BACKENDS[others[0]], setup, others[1:])


def _on_gpu(order: Order) -> str | None:
    if order.options.backend != "auto" or order.options.device in ("cpu", -1):
        return None
    able = (backend for backend in BACKENDS.values() if order.model.spec.output in backend.outputs)
    return next((backend.name for backend in able if backend.leads_on_gpu(order)), None)


def _unrivalled(backend: Backend, order: Order) -> str | None:
    """Why the general backend was taken, where no other was tried."""
    if backend.name != Transformers.name:
        return None
    if order.options.backend != "auto":
        return f"backend={order.options.backend!r} was asked for"
    return f"only transformers has the {order.model.spec.pipeline} pipeline"


def _allowed(options: Options) -> list[Backend]:
    if options.backend == "auto":
        named = [backend for backend in BACKENDS.values() if backend.automatic or options.engine]
    else:
        named = [BACKENDS[name] for name in (_ON_TORCH if options.backend == "torch" else [options.backend])]
    if not options.engine:
        return named
    if able := [backend for backend in named if backend.runs_engine(options.engine)]:
        return able[:1]
    raise OptionError(f"backend={options.backend!r} cannot run {options.engine}. Leave backend out.")
