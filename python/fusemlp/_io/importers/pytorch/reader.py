"""Reads a PyTorch module: how to call it, the shape of its rows, and which results count."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...._data import Array
from ....outputs import Heads, Output
from ..assembly import Imported, assemble
from ..chain import Chain
from ..decisions import decision_in, is_policy, labels_of, scores_of
from ..heads import ImportedHeads, needs_heads
from ..recognition import recognise
from ..trace import OTHER_ROWS, ROWS, Step, StepSpan, joined, refuse, refuse_unsupported
from .state import ModuleState, predicting
from .tracer import TorchTracer, named_results

Forward = Callable[..., Any]


def _baselines_classes(module: Any) -> set[str]:
    """The names of a module's base classes in stable-baselines3 and sb3-contrib."""
    kinds = type(module).__mro__
    return {x.__name__ for x in kinds if x.__module__.startswith(("stable_baselines3.", "sb3_"))}


def _is_baselines_policy(module: Any) -> bool:
    """Whether a module is a whole stable-baselines3 policy, and not an actor or a Q-network."""
    return any(x.endswith("Policy") for x in _baselines_classes(module) - {"BasePolicy"})


def _may_transpose(policy: Any) -> bool:
    """Whether the policy's `predict` takes images with their channels either first or last."""
    from stable_baselines3.common.preprocessing import is_image_space

    space = policy.observation_space
    return bool(is_image_space(space)) and space.shape[0] == min(space.shape)


def _act(policy: Any, x: Any) -> Any:
    """What a stable-baselines3 policy's `predict` does with deterministic=True, on tensors."""
    if _may_transpose(policy) and x.shape[1:] != policy.observation_space.shape:
        x = x.permute(0, 3, 1, 2)
    actions, space = policy._predict(x, deterministic=True), policy.action_space
    if not hasattr(space, "low"):
        return actions
    actions = actions.flatten(1)
    low, high = (actions.new_tensor(bound).flatten() for bound in (space.low, space.high))
    if policy.squash_output:
        return actions * ((high - low) / 2) + (high + low) / 2
    return actions.clamp(low, high)


def _forward(module: Any) -> Forward:
    """A call of the module on a batch, without any sampling that an argument can turn off."""
    if _is_baselines_policy(module):
        return functools.partial(_act, module)
    with contextlib.suppress(ValueError):  # a traced module has no signature
        if "deterministic" in inspect.signature(module.forward).parameters:
            return functools.partial(module, deterministic=True)
    return module


def _takes(module: Any, *arguments: Any, **keywords: Any) -> bool:
    """Whether the module's `forward` can be called with those arguments."""
    try:
        signature = inspect.signature(module.forward)
        if "deterministic" in signature.parameters:
            keywords["deterministic"] = True
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # a traced module has no signature
        names = [x.name for x in module.forward.schema.arguments[1:]]
        return sorted(names[len(arguments) :]) == sorted(keywords) and len(arguments) <= len(names)
    return True


def _has_several_inputs(module: Any, example: Any) -> bool:
    """Whether the example holds a batch for each input. A plain list of rows does not."""
    if isinstance(example, tuple | list) and example and not _takes(module, example):
        return True
    is_batches = isinstance(example, tuple) and all(hasattr(x, "shape") for x in example)
    return isinstance(example, Mapping) or (is_batches and any(x.ndim > 1 for x in example))


def _on_flat_rows(module: Any, example: Any) -> tuple[Forward, int]:
    """A call of a module with several inputs on rows that hold them in turn, and their width."""
    named: dict[Any, Any] = dict(example if isinstance(example, Mapping) else enumerate(example))
    for key, batch in named.items():
        if not np.ndim(batch) or 0 in np.shape(batch)[1:]:
            raise ValueError(
                f"example[{key!r}] must be a batch of rows, not of shape {tuple(np.shape(batch))}."
            )
    shapes = [np.shape(x)[1:] for x in named.values()]
    widths, has_names = [*map(math.prod, shapes)], isinstance(example, Mapping)
    is_spread = _takes(module, **named) if has_names else _takes(module, *example)
    if not named or not (is_spread or _takes(module, example)):
        raise ValueError(
            f"example has the inputs {[*named]}, which are not those of the module's forward."
        )

    def forward(x: Any) -> Any:
        pairs = zip(x.split(widths, 1), shapes, strict=True)
        batches = tuple(part.reshape(len(x), *shape).clone() for part, shape in pairs)
        if has_names:
            given = dict(zip(named, batches, strict=True))
            return _forward(module)(**given) if is_spread else _forward(module)(given)
        return _forward(module)(*batches) if is_spread else _forward(module)(batches)

    return forward, sum(widths)


def _constants(torch: Any, module: Any) -> list[Any]:
    """The tensors that torch.jit.freeze has moved into the module's code."""
    if not isinstance(module, torch.jit.ScriptModule) or [*module.parameters()]:
        return []
    values = module.code_with_constants[1].const_mapping.values()
    return [x for x in values if isinstance(x, torch.Tensor)]


def _observation_shape(module: Any) -> tuple[int, ...] | None:
    """The shape of a row, if the module is or holds a stable-baselines3 policy that takes it."""
    if "BasePolicy" not in _baselines_classes(module):
        return None
    if (kind := type(module.observation_space).__name__) not in ("Box", "MultiBinary"):
        refuse(f"a policy with {kind} observations", "a network takes rows of numbers")
    return tuple(module.observation_space.shape)


def _row_shape(torch: Any, module: Any, like: Any) -> tuple[int, ...]:
    """The first shape that the module takes: a policy's, or a size of a parameter or a buffer."""

    def result_shape(*shape: int) -> tuple[int, ...] | None:
        with contextlib.suppress(Exception), predicting(torch, module):
            result = _forward(module)(like.new_zeros(ROWS, *shape))
            first = next(iter(named_results(result).values()), None)
            if not isinstance(first, torch.Tensor) or first.numel() % ROWS == 0:
                return tuple(getattr(first, "shape", ()))
        return None

    if (shape := _observation_shape(module)) is not None:
        if _is_baselines_policy(module) and _may_transpose(module) and shape[0] > 1:
            refuse(
                "a policy on images without an example",
                f"it does not record whether its environment gives {shape} or "
                f"{(*shape[1:], shape[0])}. Pass a batch of observations as the environment gives "
                "them: from_torch(policy, observation[None])",
            )
        return shape
    groups = [*module.parameters()], [*module.buffers()], _constants(torch, module)
    sizes = [x.shape[i] for group in groups for i in (1, 0) for x in group if i < x.ndim <= 2]
    shapes = [*filter(None, map(_observation_shape, module.modules())), *((x,) for x in sizes)]
    taken = ((x, found) for x in dict.fromkeys(shapes) if (found := result_shape(*x)) is not None)
    for shape, found in taken:
        # One column broadcasts against any mean, so a wider row that the module insists on wins.
        wider = (x for x, other in taken if other == found and result_shape(x[-1] + 1) is None)
        return next(wider, shape) if shape == (1,) else shape
    for path, part in module.named_modules():
        is_built_in = type(part).__module__.startswith("torch.nn.modules")
        is_known = isinstance(part, torch.nn.Linear | torch.nn.PReLU) or "Norm" in str(type(part))
        if is_built_in and not is_known and any(x.ndim > 1 for x in part.parameters(False)):
            refuse(f"{type(part).__name__} {path!r}")
    raise ValueError(
        "The module takes no flat rows of any of its layers' widths. Pass a batch of its input: "
        "from_torch(module, example)."
    )


def _kept_results(
    results: Mapping[str, StepSpan | None], output: Output | None
) -> dict[str, StepSpan]:
    """All the results, but of a policy only its actions, unless `output` is a dict."""
    spans = {name: x for name, x in results.items() if x is not None}
    if not spans:
        refuse("the module", "its result does not come from its input by PyTorch's operators")
    if lost := [x for x in results if x not in spans]:
        cure = "it does not come from the input by PyTorch's operators. Wrap the module to omit it"
        refuse(f"the result {lost[0]!r}", cure)
    products = [[step for step in x.steps if step.kind == "matrix"] for x in spans.values()]
    ranks = [len(x.last.shape) for x in spans.values()]
    is_cut = is_policy(ranks, products) and not isinstance(output, Heads)
    return dict([*spans.items()][:1]) if is_cut else spans


def _are_same(a: Step, b: Step) -> bool:
    """Whether two calls ran the same operator with the same constants."""
    outlines = [(x.name, repr(x.numbers), [y.shape for y in x.arrays]) for x in (a, b)]
    return outlines[0] == outlines[1] and all(
        np.array_equal(x, y) or np.allclose(x, y, rtol=1e-6, atol=0, equal_nan=True)
        for x, y in zip(a.arrays, b.arrays, strict=True)
    )


def _trace(
    torch: Any, module: Any, forward: Forward, zeros: Any, output: Output | None
) -> dict[str, StepSpan]:
    """Traces two calls on different rows, and refuses a module that treats them differently."""
    rows = zeros.new_tensor(np.random.default_rng(0).random(zeros.shape))
    with predicting(torch, module):
        tracer = TorchTracer(torch, module, zeros.dtype)
        first = _kept_results(tracer.trace(forward, zeros, []), output)
        snapshot = ModuleState(torch, module)
        results = _kept_results(tracer.trace(forward, rows.clone(), []), output)
        if changed := snapshot.changed():
            results = _kept_results(tracer.trace(forward, rows, changed), output)
    before, steps = ([x for span in y.values() for x in span.steps] for y in (first, results))
    refuse_unsupported(steps)
    if len(before) != len(steps) or not all(map(_are_same, before, steps)):
        refuse("the module", "it depends on earlier calls, or computes outside PyTorch's operators")
    return results


def read_torch(module: Any, example: Any, output: Output | None) -> Imported:
    if not any(x.__module__ == "torch.nn.modules.module" for x in type(module).__mro__):
        cure = " Pass its policy." if hasattr(module, "policy") else ""
        raise TypeError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}.{cure}")
    import torch

    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        refuse("the module", "it has lazy parameters that no call has made yet")
    tensors = [*module.parameters(), *(x for x in _constants(torch, module) if x.ndim)]
    like = next((x.detach() for x in tensors if x.is_floating_point()), torch.zeros(0))
    forward = _forward(module)
    if _has_several_inputs(module, example):
        forward, width = _on_flat_rows(module, example)
        shape: tuple[int, ...] = (width,)
    elif not (_is_baselines_policy(module) or _takes(module, like)):
        raise ValueError(
            "The module's forward takes several inputs. Pass a batch of each: "
            "from_torch(module, (first, second))."
        )
    elif example is None:
        shape = _row_shape(torch, module, like)
    elif not (shape := np.shape(example)[1:]) or 0 in shape:
        raise ValueError(
            f"example must be a batch of rows, not of shape {tuple(np.shape(example))}."
        )

    results = _trace(torch, module, forward, like.new_zeros(ROWS, *shape), output)

    def result_of(rows: Any) -> Any:
        with predicting(torch, module):
            found = named_results(forward(rows.reshape(len(rows), *shape)))
            return torch.cat([found[x].reshape(len(rows), -1) for x in results], 1)

    def call(X: Array) -> Array:
        return result_of(like.new_tensor(X)).cpu().double().numpy()

    def precision(chain: Chain) -> dict[str, Any]:
        zeros, takes_float64 = like.new_zeros(ROWS, *shape), False
        result_dtype = result_of(zeros).dtype
        with contextlib.suppress(Exception):  # a module with float32 layers may cast its rows
            result_dtype, takes_float64 = result_of(zeros.double()).dtype, True
        is_double = like.dtype == torch.float64 or (chain.has_unknown_origin and takes_float64)
        return {
            "dtype": "float64" if is_double else "float32",
            "result_dtype": "float64" if result_dtype == torch.float64 else "float32",
            "rounding": torch.finfo(like.dtype).eps,
        }

    if len(results) > 1 or needs_heads(output):
        heads = ImportedHeads(results, output)
        chain, link = recognise(heads.span)
        return heads.assemble(chain, link, call, joined([*results.values()]), **precision(chain))
    source: Callable[[Array], Array] = call
    (span,), labels = results.values(), None
    if decides := decision_in(span) is not None:
        name = "the module's result"
        labels = labels_of(span, span := scores_of(span, name), name)
        # The module does not give its scores, so they are traced again, on a batch of another size.
        (again,) = _trace(
            torch, module, forward, like.new_zeros(OTHER_ROWS, *shape), output
        ).values()
        source = scores_of(again, name)
    chain, link = recognise(span)
    return assemble(chain, link, output, labels, source, decides, span, **precision(chain))
