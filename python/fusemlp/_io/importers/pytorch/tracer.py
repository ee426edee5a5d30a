"""Traces a PyTorch module, by running it and noting each operator that its rows pass through."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from ...._data import Array
from ..trace import MAX_STEPS, Kind, Step, StepSpan, refuse
from .storage import Storages

# The places of the rows and of the matrix among each operator's arguments.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "mv": (0, 1), "addmm": (1, 2), "addmv": (1, 2)}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["isnan", "isinf", "nan_to_num", "eq", "ne"], "unsupported"),
    "argmax": "argmax",
    "prelu_kernel": "prelu",
    "round": "threshold",
}
_LINEAR = ("add", "sub", "rsub", "neg", "cat", "clone", "copy", "mean", "stack", "sum")
_LINEAR_IN_FIRST = ("div", "flip", "index", "index_select", "to_copy")  # if the rest are constants
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "empty_like", "new_")
# These hand a tensor's values or its memory to code that cannot be traced.
_UNTRACEABLE = ("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_")
_DEPENDS_ON_ROWS = "the layers may not depend on them"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_validating() -> bool:
    """Whether a distribution is checking its arguments, which can only raise an error."""
    return any(
        x.f_globals.get("__name__") == "torch.distributions.distribution"
        and x.f_code.co_name in ("__init__", "_validate_sample")
        for x in _frames()
    )


def named_results(result: Any, name: str = "") -> dict[str, Any]:
    """The items other than None in nested containers, by their keys, fields or positions."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif dataclasses.is_dataclass(result):
        result = vars(result)
    elif isinstance(result, tuple | list):
        result = dict(enumerate(result))
    if not isinstance(result, Mapping):
        return {} if result is None else {name: result}
    found: dict[str, Any] = {}
    for key, item in result.items():
        inner = named_results(item, f"{name}.{key}" if name else str(key))
        if repeated := inner.keys() & found.keys():
            refuse("the module", f"two of its results have the name {min(repeated)!r}")
        found |= inner
    return found


class TorchTracer:
    """Traces calls of one module. A value that an earlier call left behind is unsupported."""

    def __init__(self, torch: Any, module: Any, dtype: Any) -> None:
        """`dtype` is that of the module's weights."""
        self._torch, self._steps, self._rows = torch, list[Step](), 0
        self._paths = {id(x): path for path, x in module.named_modules()}
        self._storages = Storages(torch, self._add, self._name)
        self._trained = {self._storages.key(x) for x in module.parameters() if x.requires_grad}
        self._trained.discard(None)
        self._coarsest = max(torch.finfo(x).eps for x in (dtype, torch.float32))

    def _add(self, step: Step) -> Step:
        if len(self._steps) == MAX_STEPS:
            refuse("the module", f"it runs over {MAX_STEPS:,} operators")
        self._steps.append(step)
        return step

    def _running_module(self) -> Any:
        owners = (x.f_locals.get("self") for x in _frames())
        return next((x for x in owners if id(x) in self._paths), None)

    def _name(self, operator: str) -> str:
        """The operator's name, with the module that is running it."""
        if (owner := self._running_module()) is None:
            return operator
        name, path = f"{operator} in {type(owner).__name__}", self._paths[id(owner)]
        return f"{name} {path!r}" if path else name

    def _in_float64(self, x: Any) -> Any:
        torch = self._torch
        if isinstance(x, torch.Tensor):
            return x.detach().to("cpu", self._in_float64(x.dtype), copy=True)
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def _written(self, operator: Any, arguments: Any, keywords: Any) -> list[tuple[Any, bool]]:
        """Each tensor that an operator may write to, and whether it also reads that tensor."""
        declared = operator._schema.arguments
        given = dict(zip((x.name for x in declared), arguments, strict=False)) | keywords
        return [
            (tensor, not x.kwarg_only and operator._schema.name != "aten::copy_")
            for x in declared
            if x.alias_info is not None and x.alias_info.is_write
            for tensor in self._torch.utils._pytree.tree_leaves(given.get(x.name))
        ]

    def _dispatch(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        torch, storages, trees = self._torch, self._storages, self._torch.utils._pytree
        name, tags = operator.overloadpacket.__name__.strip("_"), operator.tags
        leaves, tree = trees.tree_flatten((arguments, keywords))
        traced = [place for place, x in enumerate(leaves) if storages.is_traced(x)]
        is_random = torch.Tag.nondeterministic_seeded in tags and "rrelu" not in name
        if not (traced or is_random) or name.startswith(_SHAPE_ONLY):
            found = operator(*arguments, **keywords)
            return found.zero_() if name.startswith(("empty", "new_empty")) else found
        if torch.Tag.inplace_view in tags:
            return operator(*arguments, **keywords)

        written = self._written(operator, arguments, keywords)
        # A tensor that is only overwritten counts as a source only if nothing else does.
        unread = [x for x, is_read in written if not is_read]
        read = [x for x in traced if _count(leaves, leaves[x]) > _count(unread, leaves[x])]
        sources = {place: storages.read(leaves[place]) for place in read or traced}
        fixed = [None if i in sources else self._in_float64(x) for i, x in enumerate(leaves)]
        for place in set(traced) - sources.keys():
            fixed[place] = torch.zeros_like(fixed[place])
        found = operator(*arguments, **keywords)
        results = [] if found is None else trees.tree_leaves(found)
        if any(isinstance(x, bool | int | float) for x in results) and not _is_validating():
            what = "a number read from the rows, from a random draw or from an earlier call"
            refuse(self._name(what), _DEPENDS_ON_ROWS)
        is_masked = name != "index" or any(x.is_condition for x in sources.values())
        if torch.Tag.dynamic_output_shape in tags and is_masked:
            refuse(self._name(f"{name}, whose shape is read from the rows,"), _DEPENDS_ON_ROWS)
        targets = [x for x, _ in written if not results or _count(results, x)]
        changed = [place for place, x in enumerate(leaves) if _count([y for y, _ in written], x)]

        def run(values: Sequence[Array], which: int) -> Array:
            """Gives the result of that number, or that argument if there are no results."""
            given: list[Any] = [
                x.clone() if i in changed and x is not None else x for i, x in enumerate(fixed)
            ]
            for place, value in zip(sources, values, strict=True):
                given[place] = torch.tensor(value)
            arguments, keywords = trees.tree_unflatten(given, tree)
            try:
                again = operator(*arguments, **keywords)
            except RuntimeError as error:
                refuse(name, f"it cannot be run in float64 ({error})")
            return (given if again is None else trees.tree_leaves(again))[which].numpy()

        # An operator that returns nothing is known by what it writes into its arguments.
        for which, tensor in enumerate(results or leaves):
            is_target = _count(targets, tensor) > 0
            if not isinstance(tensor, torch.Tensor) or not (results or is_target):
                continue
            if storages.key(tensor) is None:
                refuse(self._name(name), "its result is not a dense tensor")
            if not is_target and storages.key(tensor) in map(storages.key, leaves):
                storages.note_view(tensor, leaves[0])
                continue
            step = Step(self._name(name), "plain", tuple(tensor.shape), [*sources.values()])
            step.run = lambda *values, which=which: run(values, which)
            self._describe(step, name, tensor, fixed, [*sources], keywords.get("alpha", 1))
            if name == "mul" and len(traced) == 1:
                step.is_learned_scale = not self._trained.isdisjoint(map(storages.key, leaves))
            if is_random:
                step.kind, step.reason = "unsupported", "it is random"
            (storages.write if is_target else storages.create)(tensor, self._add(step))
        return found

    def _describe(
        self,
        step: Step,
        name: str,
        result: Any,
        fixed: Sequence[Any],
        traced: list[int],
        alpha: float,
    ) -> None:
        torch = self._torch
        tensors = [x for x in fixed if self._storages.key(x) is not None and not x.is_complex()]
        step.numbers = [float(x) for x in fixed if type(x) in (int, float)]
        step.numbers += [float(x) for x in tensors if x.numel() == 1]
        step.arrays = [x.numpy() for x in tensors if x.numel() > 1]
        if name in (*_LINEAR, *_PRODUCTS, "mul"):
            step.bounds = "none" if name in _LINEAR or len(traced) == 1 else "zero"
        elif name in _LINEAR_IN_FIRST and traced == [0] and result.is_floating_point():
            is_floor_division = any(isinstance(x, str) for x in fixed)
            step.bounds = "any" if is_floor_division else "none"
        if not result.is_floating_point():
            step.value_kind = "b" if result.dtype == torch.bool else "i"
        if name in _PRODUCTS and traced == [_PRODUCTS[name][0]]:
            matrix = fixed[_PRODUCTS[name][1]].to_dense().numpy()
            step.kind, step.has_bias = "matrix", name.startswith("add")
            step.weight = alpha * matrix.reshape(-1, matrix.shape[-1] if matrix.ndim > 1 else 1)
        elif name.startswith("native_batch_norm") and traced == [0] and fixed[5] is not True:
            # A cumulative average has no momentum, and gets PyTorch's default.
            is_cumulative = getattr(self._running_module(), "momentum", 0) is None
            arrays = [None if x is None else x.numpy() for x in fixed[1:5]]
            step.mark_batch_norm(self._rows, arrays, 0.1 if is_cumulative else fixed[-2], fixed[-1])
        elif name in ("add", "sub", "rsub") and len(set(step.sources)) == 2:
            step.kind = "sum"
        else:
            step.kind = (
                "argmax" if name == "max" and not step.is_real else _KINDS.get(name, "plain")
            )
        if result.is_complex():
            step.kind = "unsupported"
        elif step.is_real and torch.finfo(result.dtype).eps > self._coarsest:
            step.kind, step.reason = "unsupported", f"it rounds to {result.dtype}"

    def _call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """Intercepts calls that run no operator: conversions to NumPy or lists, and dropout."""
        name = getattr(function, "__name__", "")
        if name in _UNTRACEABLE and self._storages.is_traced(arguments[0]):
            refuse(
                self._name(name), "it takes the rows out of PyTorch, where they cannot be followed"
            )
        given = dict(zip(("input", "p", "training"), arguments, strict=False)) | keywords
        if "dropout" not in name or not self._storages.is_traced(x := given.get("input")):
            return function(*arguments, **keywords)
        if given.get("training", given.get("train")):
            refuse(self._name("dropout"), "it stays on in eval mode. Pass it self.training")
        source = self._storages.read(x)
        step = Step(self._name("dropout"), "dropout", source.shape, [source], numbers=[given["p"]])
        if given.get("inplace") or name.endswith("_"):
            self._storages.write(x, self._add(step))
            return x
        return self._storages.drop_out(x, self._add(step))

    def trace(
        self, forward: Callable[[Any], Any], x: Any, changed: list[Any]
    ) -> dict[str, StepSpan | None]:
        """The steps to each result of forward(x) by its name, or None if x does not lead to it.

        `changed` lists any of the module's tensors that its calls keep changing.
        """
        from torch.utils._python_dispatch import TorchDispatchMode

        refusals: list[ValueError] = []

        class Operators(TorchDispatchMode):  # type: ignore[misc]
            def __torch_dispatch__(
                _, operator: Any, types: Any, args: Any, kwargs: Any = None
            ) -> Any:
                try:
                    return self._dispatch(operator, args, kwargs or {})
                except ValueError as refusal:
                    refusals.append(refusal)
                    raise

        class Functions(self._torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(
                _, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return self._call(function, args, kwargs or {})

        state = Step("the module", "unsupported", (), reason="its result depends on earlier calls")
        self._steps, self._rows = [state], len(x)
        self._storages.invalidate(state, changed)
        self._storages.create(x, entry := Step("the input", "input", tuple(x.shape)))
        try:
            with Functions(), Operators():
                result = forward(x)
        finally:  # TorchScript turns a refusal into its own error, and a module may catch one
            if refusals:
                raise refusals[0] from None
        lasts = {
            name: self._storages.read(x) if self._storages.is_traced(x) else None
            for name, x in named_results(result).items()
        }
        state.name = next((x.name for x in self._steps[::-1] if state in x.sources), state.name)
        whole = StepSpan(entry, self._steps, entry.shape[0])
        return {name: whole.up_to(last) if last else None for name, last in lasts.items()}


def _count(items: Sequence[Any], item: Any) -> int:
    """Counts by identity, since == compares tensors item by item."""
    return sum(x is item for x in items)
