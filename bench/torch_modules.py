"""The networks of modern_layers.py, written as a PyTorch user would, with fusemlp's weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fusemlp as fm

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "identity": nn.Identity}


class Gate(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, z: Tensor) -> Tensor:
        gate, value = z.chunk(2, dim=1)
        return self.activation(gate) * value


class Branches(nn.Module):
    """Computes join(first(x), second(x))."""

    def __init__(self, join: Callable[..., Tensor], first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.join, self.first, self.second = join, first, second

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.first(x), self.second(x))


def side_by_side(x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([x, y], dim=1)


def linear(p: Any, name: str) -> nn.Linear:
    module = nn.Linear(*p[f"{name}.weight"].shape, bias=f"{name}.bias" in p)
    module.load_state_dict({x: torch.tensor(p[f"{name}.{x}"].T) for x in module.state_dict()})
    return module


def sequential(layers: Any, p: Any, prefix: str) -> nn.Sequential:
    modules: list[nn.Module] = []
    for index, layer in enumerate(layers):
        name = f"{prefix}.{index}"
        match layer:
            case fm.Dense(activation=kind):
                modules += [linear(p, name), ACTIVATIONS[kind]()]
            case fm.Activation(activation=kind):
                modules.append(ACTIVATIONS[kind]())
            case fm.Gated(activation=kind):
                modules += [linear(p, name), Gate(ACTIVATIONS[kind]())]
            case fm.BatchNorm():
                modules.append(
                    nn.BatchNorm1d(len(p[f"{name}.gain"]), layer.epsilon, layer.momentum)
                )
            case fm.RMSNorm():
                epsilon = layer.epsilon or torch.finfo(torch.float32).eps
                modules.append(nn.RMSNorm(len(p[f"{name}.gain"]), epsilon))
            case fm.Residual(shortcut="linear"):
                shortcut = linear(p, f"{name}.shortcut.0")
                modules.append(Branches(torch.add, shortcut, sequential(layer.layers, p, name)))
            case fm.Concat():
                inner = sequential(layer.layers, p, name)
                modules.append(Branches(side_by_side, nn.Identity(), inner))
            case _:
                raise NotImplementedError(f"{layer} has no PyTorch form here.")
    return nn.Sequential(*(x for x in modules if not isinstance(x, nn.Identity)))


def mean_cost(output: Any, z: Tensor, *targets: Tensor) -> Tensor:
    match output:
        case Mapping():
            parts = z.split([head.width for head in output.values()], dim=1)
            return sum(mean_cost(*x) for x in zip(output.values(), parts, targets, strict=True))
        case fm.Bounded(activation="tanh"):
            return functional.mse_loss(z.tanh(), *targets) * (z.shape[1] / 2)
        case fm.Categorical():
            return functional.cross_entropy(z, *targets)
        case fm.Gaussian():
            return functional.mse_loss(z, *targets) * (z.shape[1] / 2)
    raise NotImplementedError(f"{output} has no PyTorch form here.")


def model_of(net: fm.MLP) -> tuple[Callable[..., Tensor], nn.Module]:
    """Returns loss(inputs, *targets), and the module that has its parameters."""
    p, output = net.state_dict(), net.output
    output = dict(output) if isinstance(output, Mapping) else output  # for torch.compile
    model = sequential(net.hidden, p, "hidden").append(linear(p, "output"))
    return lambda inputs, *targets: mean_cost(output, model(inputs), *targets), model
