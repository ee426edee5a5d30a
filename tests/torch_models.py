"""PyTorch modules as people write them, each with the shape of a row."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from wide_rows import assert_same_on_wide_rows


class Own(nn.Module):
    """A module whose forward pass is the given function of the module and x."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def applying(function):
    return Own(lambda _, x: function(x))


def residual(*layers):
    return Own(lambda self, x: x + self.branch(x), branch=nn.Sequential(*layers))


def _images(self, x):
    x = (x.view(x.size(0), -1) / 255 - 0.13) / 0.3
    x = F.dropout(F.relu(self.first(x), inplace=True), 0.2, self.training)
    return F.log_softmax(self.last(x), dim=1)


def _in_place(self, x):
    out = self.norm(self.inner(x))
    out += x
    return out.relu_()


def activations():
    return [
        *(nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.Hardtanh(), nn.Sigmoid(), nn.Softplus()),
        *(nn.ELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.PReLU()),
        *(nn.PReLU(7), nn.Softmax(dim=-1), applying(torch.sin), applying(torch.abs)),
    ]


def _models():
    Linear, Norm, Sequential = nn.Linear, nn.BatchNorm1d, nn.Sequential
    yield "activations", (7,), Sequential(*(residual(Linear(7, 7), x) for x in activations()))
    yield (
        "batch_norms",
        (6,),
        Sequential(
            Norm(6),
            Sequential(Linear(6, 9, bias=False), Norm(9), nn.ReLU()),
            Sequential(Linear(9, 8), nn.GELU(), Norm(8), nn.Dropout(0.1)),
            Linear(8, 4),
            nn.Softmax(dim=1),
        ),
    )
    yield "images", (1, 3, 4), Own(_images, first=Linear(12, 9), last=Linear(9, 5))
    yield (
        "tabular_resnet",
        (6,),
        Sequential(
            Linear(6, 8),
            *(
                residual(Norm(8), Linear(8, 12), nn.ReLU(), nn.Dropout(), Linear(12, 8))
                for _ in "ab"
            ),
            *(Norm(8), nn.ReLU(), Linear(8, 1), nn.Sigmoid(), nn.Flatten(0)),
        ),
    )
    yield (
        "layer_norms",
        (2, 3),
        Sequential(
            *(nn.Flatten(), Linear(6, 9), nn.LayerNorm(9, eps=1e-3), nn.SiLU(), Norm(9)),
            residual(nn.LayerNorm(9, elementwise_affine=False), residual(Linear(9, 9), nn.Tanh())),
            Own(_in_place, inner=Linear(9, 9), norm=nn.LayerNorm(9, 1e-12, bias=False)),
            Linear(9, 2, bias=False),
        ),
    )
    yield (
        "surrogate",
        (3,),
        Own(
            lambda self, x: self.layers((x - self.mean) / self.std) * self.std[:2] + self.mean[:2],
            layers=Sequential(Linear(3, 9), applying(lambda x: torch.sin(30 * x)), Linear(9, 2)),
            mean=torch.tensor([1013.0, -40, 0.001]),
            std=torch.tensor([70.0, 9, 1e-4]),
        ),
    )
    yield (
        "projection",
        (5,),
        Own(
            lambda self, x: torch.tanh(self.last(F.relu(self.deep(x) + self.short(x)))),
            deep=Sequential(Linear(5, 11), nn.ReLU(), Linear(11, 8), Norm(8)),
            short=Sequential(Linear(5, 8, bias=False), Norm(8)),
            last=Linear(8, 2),
        ),
    )


def trained_look(module):
    """Moves every gain, shift, slope and running statistic away from its initial value."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith(("weight", "bias", "running_mean")) and tensor.ndim == 1:
                tensor += 0.4 * torch.randn_like(tensor)
            elif name.endswith("running_var"):
                tensor *= 0.3 + 2 * torch.rand_like(tensor)
    return module


def models():
    torch.manual_seed(0)
    return {name: (trained_look(module), shape) for name, shape, module in _models()}


def rows_for(name, shape):
    x = torch.randn(21, *shape, generator=torch.Generator().manual_seed(1))
    if name == "surrogate":
        return x * torch.tensor([70, 9, 1e-4]) + torch.tensor([1013, -40, 0.001])
    return 100 + 60 * x if name == "images" else x


def assert_same_everywhere(net, module):
    """On rows of every size, the network is as close to a float64 copy as rounding allows."""
    exact = copy.deepcopy(module).double().eval()
    with torch.no_grad():
        assert_same_on_wide_rows(net, lambda X: exact(torch.tensor(X)).numpy())
