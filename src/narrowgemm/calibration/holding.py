"""Lends a model the tensors that it runs on during calibration, a block at a time.

Whatever is lent is taken back, so the model ends as it began, also after an error.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter, Sequential

# For a module whose own matrices are placeholders: a context that gives the real ones, by name.
Streamed = Callable[[], contextlib.AbstractContextManager[Mapping[str, Tensor]]]


def blocks_of(model: Module, layers: Collection[Module]) -> list[Module]:
    """The members of the model's outermost lists that hold any of the `layers`."""

    def search(module: Module, is_member: bool) -> Iterator[Module]:
        is_list = isinstance(module, ModuleList | Sequential)
        if is_member and not is_list and type(module).forward is not Module.forward:
            if any(each in layers for each in module.modules()):
                yield module
            return
        for child in module.children():
            yield from search(child, is_list)

    return list(dict.fromkeys(search(model, is_member=False)))


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Gradients overflow fp16, and a CPU without bf16 instructions is far faster in fp32."""
    if device.type in ("cpu", "meta"):
        features = torch.cpu.get_capabilities()
        has_bf16 = any(features.get(each) for each in ("avx512_bf16", "amx_bf16", "bf16"))
        return dtype if dtype == torch.bfloat16 and has_bf16 else torch.float32
    return dtype if dtype == torch.bfloat16 else torch.float32


@contextlib.contextmanager
def wrapped(modules: Iterable[Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Makes each module's `forward` call `wrapper(module, forward, *args, **kwargs)`."""
    with contextlib.ExitStack() as undo:
        for module in dict.fromkeys(modules):
            own = vars(module)
            if "forward" in own:  # as under accelerate, or under another wrapper of ours
                undo.callback(own.__setitem__, "forward", own["forward"])
            else:
                undo.callback(own.pop, "forward")
            forward = module.forward
            own["forward"] = functools.wraps(forward)(functools.partial(wrapper, module, forward))
        yield


class Lender:
    """The matrices of the `layers` that lie in blocks are lent only while they are needed.

    Args:
        streamed: for the modules whose matrices the model does not hold.
        device: where the model runs. None leaves each tensor where it is.
    """

    def __init__(
        self,
        model: Module,
        layers: Collection[Module],
        streamed: Mapping[Module, Streamed],
        device: torch.device | None = None,
    ) -> None:
        self.model, self._streamed, self._device = model, streamed, device
        every = {*layers, *streamed}
        self.blocks = blocks_of(model, every)
        self._in_blocks = {each for block in self.blocks for each in block.modules()} & every
        self._own = {module: dict(module._parameters) for module in layers}
        self._held: set[Module] = set()

    @property
    def device(self) -> torch.device:
        """Where batches go. If the first layer is offloaded, its hook moves them on."""
        first = self._device or next(self.model.parameters()).device
        return torch.device("cpu") if first.type == "meta" else first

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within it the model is in eval mode, and no gradient reaches its parameters."""
        modules = list(self.model.modules())
        with contextlib.ExitStack() as undo:
            for module in modules:
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            undo.enter_context(self._lent(each for each in modules if each not in self._in_blocks))
            undo.enter_context(wrapped([*self.blocks, *self._in_blocks], self._call))
            yield

    def holding(self, module: Module) -> contextlib.AbstractContextManager[None]:
        """Keeps the matrices in `module` for several calls."""
        inside = (each for each in module.modules() if each in self._in_blocks)
        return self._lent([each for each in inside if each not in self._held])

    @contextlib.contextmanager
    def originals(self, layer: Module) -> Iterator[Mapping[str, Tensor]]:
        """A layer's parameters, in the dtypes that they are stored in."""
        with self._stream(layer) as real:
            own = {name: each for name, each in self._own[layer].items() if each is not None}
            yield {name: real.get(name, each).detach() for name, each in own.items()}

    def _stream(self, module: Module) -> contextlib.AbstractContextManager[Mapping[str, Tensor]]:
        return self._streamed[module]() if module in self._streamed else contextlib.nullcontext({})

    def _call(self, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module in self._held:
            return forward(*args, **kwargs)
        with self.holding(module):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _lent(self, modules: Iterable[Module]) -> Iterator[None]:
        tied: dict[int, Any] = {}
        with contextlib.ExitStack() as undo:
            for module in modules:
                self._held.add(module)
                undo.callback(self._held.remove, module)
                real = undo.enter_context(self._stream(module))
                tensors: Any
                for tensors in (module._parameters, module._buffers):
                    undo.callback(tensors.update, dict(tensors))
                    for name, own in tensors.items():
                        if own is None:
                            continue
                        if name in real or id(own) not in tied:
                            tied[id(own)] = self._working(real.get(name, own), own)
                        tensors[name] = tied[id(own)]
            yield

    def _working(self, values: Tensor, own: Tensor) -> Tensor:
        if not values.is_floating_point() and self._device is None:
            return values  # such as the codes of a layer that is already packed
        device = None if values.is_meta else self._device
        values = in_working_dtype(values.detach().to(device, own.dtype))
        # Autograd cannot save a tensor that was made in inference mode.
        values = values.clone() if values.is_inference() else values
        return Parameter(values, requires_grad=False) if isinstance(own, Parameter) else values


def in_working_dtype(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return tensor
    return tensor.to(working_dtype(tensor.dtype, tensor.device))
