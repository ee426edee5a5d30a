"""Runs a PyTorch module in its own eval mode, and puts back all that this changes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any


def _tensors(torch: Any, part: Any) -> dict[str, Any]:
    """A module's own parameters, buffers and other dense tensors, by name."""
    named = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
    return {
        name: x
        for name, x in (*named, *vars(part).items())
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_quantized
    }


def _are_same(a: Any, b: Any) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return a.equal(b) or a.allclose(b, rtol=0, atol=0, equal_nan=True)


class ModuleState:
    """The attributes of a module and of its parts, with the values of their tensors."""

    def __init__(self, torch: Any, module: Any) -> None:
        parts = [*module.modules()]
        containers = [
            x
            for part in parts
            for x in (vars(part), *vars(part).values())
            if isinstance(x, dict | list | set)
        ]
        self._containers: list[tuple[Any, Any]] = [(x, copy.copy(x)) for x in containers]
        self._modes = [(x, x.training) for x in parts if hasattr(x, "training")]
        self._tensors = [
            (part, name, x, x.data, x.detach().clone())
            for part in parts
            for name, x in _tensors(torch, part).items()
        ]

    def changed(self) -> list[Any]:
        """The module's present tensors whose values are not those of the snapshot."""
        present = ((getattr(part, name, None), values) for part, name, *_, values in self._tensors)
        return [x for x, values in present if hasattr(x, "equal") and not _are_same(x, values)]

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            elif isinstance(container, set):
                container ^= container ^ contents
            else:
                for key in container.keys() - contents.keys():
                    del container[key]
                for key, value in contents.items():
                    container[key] = value
        # TorchScript keeps modes and tensors outside of Python's containers.
        for part, mode in self._modes:
            part.training = mode
        for part, name, tensor, data, values in self._tensors:
            if getattr(part, name) is not tensor:
                setattr(part, name, tensor)
            if not tensor.is_set_to(data):
                tensor.data = data
            if not _are_same(data, values):
                data.copy_(values)


@contextlib.contextmanager
def predicting(torch: Any, module: Any) -> Iterator[None]:
    """Puts the module in eval mode, and afterwards restores it and the random generator."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.jit.optimized_execution(False),  # fused kernels would run unseen
        torch.random.fork_rng(devices=[]),
    ):
        snapshot = ModuleState(torch, module)
        try:
            # A module from torch.export has the mode that it was exported in, and cannot change it.
            with contextlib.suppress(NotImplementedError):
                module.eval()
            yield
        finally:
            snapshot.restore()
