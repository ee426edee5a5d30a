"""Traces a PyTorch module, by running it and noting each operator that its rows pass through."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._data import Array
from ...outputs import Output
from .assembly import Imported, assemble
from .recognition import recognise
from .trace import MAX_STEPS, ROWS, Kind, Span, Step, refuse

# The places of the rows and of the matrix among each operator's arguments.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "addmm": (1, 2), "addmv": (1, 2)}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["isnan", "isinf", "nan_to_num", "eq", "ne", "index_put"], "foreign"),
    "prelu_kernel": "prelu",
}
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "empty_like", "new_")


class _Tracer:
    def __init__(self, torch: Any, module: Any) -> None:
        self.torch, self.steps = torch, list[Step]()
        self._paths = {id(x): path for path, x in module.named_modules()}
        self._known: dict[int, tuple[Any, Step]] = {}  # holding each tensor keeps its id its own

    def note(self, tensor: Any, step: Step) -> None:
        if len(self.steps) == MAX_STEPS:
            refuse("the module", f"it runs over {MAX_STEPS:,} operators")
        self._known[id(tensor)] = tensor, step
        self.steps.append(step)

    def step_of(self, x: Any) -> Step | None:
        return self._known[id(x)][1] if id(x) in self._known else None

    def _name(self, operator: str) -> str:
        """With the module that is running it."""
        frame = inspect.currentframe()
        while frame is not None and id(frame.f_locals.get("self")) not in self._paths:
            frame = frame.f_back
        if frame is None:
            return operator
        path = self._paths[id(owner := frame.f_locals["self"])]
        return f"{operator} in {type(owner).__name__}" + f" {path!r}" * bool(path)

    def _in_float64(self, x: Any) -> Any:
        torch = self.torch
        if isinstance(x, torch.Tensor):
            return x.detach().to("cpu", self._in_float64(x.dtype), copy=True)
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def dispatch(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        torch, trees = self.torch, self.torch.utils._pytree
        leaves, tree = trees.tree_flatten((arguments, keywords))
        name = operator.overloadpacket.__name__.strip("_")
        sources = {place: step for place, x in enumerate(leaves) if (step := self.step_of(x))}
        if not sources or name.startswith(_SHAPE_ONLY):
            return operator(*arguments, **keywords)
        fixed = [None if i in sources else self._in_float64(x) for i, x in enumerate(leaves)]
        results = trees.tree_leaves(found := operator(*arguments, **keywords))
        if any(isinstance(x, bool | int | float) for x in results):
            refuse(self._name("a number read from the rows"), "the layers may not depend on them")

        def run(*values: Array, which: int) -> Array:
            given = [*fixed]
            for place, value in zip(sources, values, strict=True):
                given[place] = torch.tensor(value)
            if operator._schema.is_mutable and 0 not in sources:
                given[0] = trees.tree_map(torch.clone, given[0])
            arguments, keywords = trees.tree_unflatten(given, tree)
            return trees.tree_leaves(operator(*arguments, **keywords))[which].numpy()

        for which, tensor in enumerate(results):
            if tensor is not None:
                step = Step(self._name(name), "plain", tuple(tensor.shape), [*sources.values()])
                step.run = lambda *values, which=which: run(*values, which=which)
                self._describe(step, name, fixed, [*sources], keywords.get("alpha", 1))
                if torch.Tag.nondeterministic_seeded in operator.tags and "rrelu" not in name:
                    step.kind = "foreign"
                self.note(tensor, step)
        return found

    def _describe(
        self, step: Step, name: str, fixed: Sequence[Any], live: list[int], alpha: float
    ) -> None:
        tensors = [x for x in fixed if isinstance(x, self.torch.Tensor) and x.numel() == 1]
        step.numbers = [float(x) for x in fixed if type(x) in (int, float)]
        step.numbers += [float(x) for x in tensors]
        if name in _PRODUCTS and live == [_PRODUCTS[name][0]]:
            matrix = fixed[_PRODUCTS[name][1]].numpy()
            step.kind, step.has_bias = "matrix", name.startswith("add")
            step.weight = alpha * matrix.reshape(-1, matrix.shape[-1] if matrix.ndim > 1 else 1)
        elif name in ("add", "sub", "rsub") and len(set(step.sources)) == 2:
            step.kind = "sum"
        else:
            step.kind = _KINDS.get(name, "plain")

    def call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Dropout does nothing in prediction, so it must be seen before it becomes operators."""
        if "dropout" not in getattr(function, "__name__", "") or not arguments:
            return function(*arguments, **keywords)
        given = dict(zip(("input", "p", "training"), arguments, strict=False)) | keywords
        if (source := self.step_of(given["input"])) is None:
            return function(*arguments, **keywords)
        if given.get("training", given.get("train")):
            refuse(self._name("dropout"), "it stays on in eval mode. Pass it self.training")
        self.note(
            same := given["input"] if given.get("inplace") else given["input"].clone(),
            Step(self._name("dropout"), "dropout", source.shape, [source], numbers=[given["p"]]),
        )
        return same

    def trace(self, module: Any, x: Any) -> Span:
        from torch.utils._python_dispatch import TorchDispatchMode

        class Operators(TorchDispatchMode):  # type: ignore[misc]
            def __torch_dispatch__(
                _, operator: Any, types: Any, args: Any, kwargs: Any = None
            ) -> Any:
                return self.dispatch(operator, args, kwargs or {})

        class Functions(self.torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(
                _, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return self.call(function, args, kwargs or {})

        self.note(x, entry := Step("the input", "input", tuple(x.shape)))
        with Functions(), Operators():
            result = _only_tensor(self.torch, module(x))
        if (last := self.step_of(result)) is None:
            refuse("the module", "its result does not come from its input by PyTorch's operators")
        return Span(entry, self.steps[1:], ROWS).up_to(last)


def _only_tensor(torch: Any, result: Any) -> Any:
    leaves = torch.utils._pytree.tree_leaves(result)
    if len(leaves) != 1 or not isinstance(leaves[0], torch.Tensor):
        refuse(f"a module that returns a {type(result).__name__}", "it must return one tensor")
    return leaves[0]


@contextlib.contextmanager
def _predicting(torch: Any, module: Any) -> Iterator[None]:
    modes = [(x, x.training) for x in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def _row_shape(torch: Any, module: Any, like: Any) -> tuple[int, ...]:
    """The first size of a parameter, or else of a buffer, that the module takes as a width."""
    groups = [*module.parameters()], [*module.buffers()]
    sizes = [x.shape[i] for group in groups for i in (1, 0) for x in group if i < x.ndim <= 2]
    for width in dict.fromkeys(sizes):
        with contextlib.suppress(Exception):
            result = torch.utils._pytree.tree_leaves(module(like.new_zeros(ROWS, width)))[0]
            if not isinstance(result, torch.Tensor) or result.numel() % ROWS == 0:
                return (width,)
    for path, part in module.named_modules():
        is_built_in = type(part).__module__.startswith("torch.nn.modules")
        is_known = isinstance(part, torch.nn.Linear | torch.nn.PReLU) or "Norm" in str(type(part))
        if is_built_in and not is_known and any(x.ndim > 1 for x in part.parameters(False)):
            refuse(f"{type(part).__name__} {path!r}")
    raise ValueError(
        "The module takes no flat rows of any of its layers' widths. Pass a batch of its input: "
        "from_torch(module, example)."
    )


def read_torch(module: Any, example: Any, output: Output | None) -> Imported:
    if not any(x.__module__ == "torch.nn.modules.module" for x in type(module).__mro__):
        raise TypeError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}.")
    import torch

    like = next((x.detach() for x in module.parameters() if x.is_floating_point()), torch.zeros(0))
    if example is not None and (len(np.shape(example)) < 2 or 0 in np.shape(example)[1:]):
        raise ValueError(
            f"example must be a batch of rows, not of shape {tuple(np.shape(example))}."
        )
    with _predicting(torch, module):
        shape = _row_shape(torch, module, like) if example is None else np.shape(example)[1:]
        span = _Tracer(torch, module).trace(module, like.new_zeros(ROWS, *shape))
        chain, link = recognise(span)

    def source(X: Array) -> Array:
        with _predicting(torch, module):
            result = module(like.new_tensor(X).reshape(len(X), *shape))
            return _only_tensor(torch, result).cpu().double().numpy()

    dtype, rounding = (
        "float64" if like.element_size() == 8 else "float32",
        torch.finfo(like.dtype).eps,
    )
    return assemble(chain, link, output, None, source=source, dtype=dtype, rounding=rounding)
