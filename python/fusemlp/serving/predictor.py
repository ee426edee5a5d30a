"""What a network can do without training: predict, and be copied or pickled."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self, overload

import numpy as np

from .. import _checks, _io
from .._data import Array, squeeze
from .._engine import MAX_THREADS, HeadSlice, Layout, Model, default_threads
from .._train import measure
from ..distributions import Distribution
from ..errors import ModelFileError
from ..layers import Layer
from ..outputs import Bounded, Categorical, Output, output_of
from ..outputs.base import sigmoid, softmax


def _described(part: Any) -> str:
    return repr(part) if getattr(part, "has_bias", True) else f"{part!r} without bias"


def probabilities_of(output: Output, z: Array) -> Array:
    """Returns what `predict_proba` gives for a classifier's linear outputs."""
    return softmax(z) if isinstance(output, Categorical) else squeeze(sigmoid(z))


def check_has_classes(layout: Layout) -> None:
    if not any(x.output.is_classifier for x in layout.heads):
        raise TypeError(
            f"predict_proba is for Categorical and Bernoulli outputs, not "
            f"{type(layout.output).__name__}. Use predict or predict_distribution."
        )


def by_head(layout: Layout, values: Sequence[Any]) -> Any:
    """Returns a dict of the heads' values, or the only output's."""
    if not layout.has_heads:
        return values[0]
    return {head.name: x for head, x in zip(layout.heads, values, strict=True)}


class Predictor:
    """The base of `MLP` and `QuantizedMLP`."""

    _KIND: ClassVar[str]  # the name of the class in files
    _model: Model

    @classmethod
    def _of(cls, model: Model) -> Self:
        net = cls.__new__(cls)
        net._model = model
        return net

    @property
    def inputs(self) -> int:
        """The number of columns of X."""
        return self._model.layout.inputs

    @property
    def hidden(self) -> tuple[Layer, ...]:
        """The hidden layers."""
        return self._model.layout.hidden

    @property
    def output(self) -> Output:
        """The output distribution, which decides the cost. Several heads act as a dict."""
        return output_of(self._model.layout)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64: the type of the parameters and of the arithmetic."""
        return self._model.layout.dtype

    @property
    def columns(self) -> tuple[Any, ...] | None:
        """The labels of the first frame that it was fitted on. Later frames are matched by them."""
        return self._model.scaler.columns

    @property
    def threads(self) -> int:
        """The most threads to use. Set it to None for the default. It is not saved."""
        return self._model.runtime.threads or default_threads()

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._model.runtime.set_threads(
            None if count is None else _checks.whole("threads", count, most=MAX_THREADS)
        )

    def _by_head(self, values: Sequence[Any]) -> Any:
        return by_head(self._model.layout, values)

    def predict(self, X: Any) -> Any:
        """The output's point estimate for each row: a label, a mean, a median and so on.

        With several heads, this and the other predictions are dicts.
        """
        model = self._model
        if not model.layout.has_heads:
            return model.runtime.outputs(X, model.layout.output.point_estimate)
        z = model.runtime.outputs(X)
        return {x.name: x.output.point_estimate(z[:, x.columns]) for x in model.layout.heads}

    def predict_proba(self, X: Any) -> Any:
        """Each class's probability for a Categorical output, and each label's for a Bernoulli.

        With several heads, the dict has only those of these two kinds.
        """
        model = self._model
        output = model.layout.output
        if isinstance(output, Categorical):
            return model.runtime.probabilities(X)
        if output.is_classifier:
            return squeeze(model.runtime.probabilities(X))
        check_has_classes(model.layout)
        z = model.runtime.outputs(X).astype(self.dtype, copy=False)
        heads = [x for x in model.layout.heads if x.output.is_classifier]
        return {x.name: probabilities_of(x.output, z[:, x.columns]) for x in heads}

    def predict_distribution(self, X: Any) -> Any:
        """p(y | x) for each row: its parameters, mean, std, quantile, log_prob and sample.

        With several heads, the dict leaves out `Bounded` ones, which have no distribution.
        """
        layout, z = self._model.layout, self._model.runtime.outputs(X)
        heads = [x for x in layout.heads if not isinstance(x.output, Bounded)] or layout.heads
        found = {
            x.name: self._distribution(x, np.ascontiguousarray(z[:, x.columns])) for x in heads
        }
        return found if layout.has_heads else found[""]

    def _distribution(self, head: HeadSlice, z: Array) -> Distribution:
        runtime = self._model.runtime
        scaler = runtime.scaler.of_head(head)
        distribution = head.output.distribution_of(z, scaler)
        distribution._stretch, distribution._columns = scaler.stretch, scaler.columns
        distribution._threads = runtime.native_threads
        if scaler.is_unvalidated:
            # A learned spread is the model's own prediction, which one may want to draw from.
            is_fixed = head.output.has_fixed_scale
            distribution._refused = ("quantile", "std", "sample") if is_fixed else ("quantile",)
        return distribution

    def linear_outputs(self, X: Any) -> Any:
        """The last affine layer's values, (rows, output.width): a classifier's logits."""
        layout, z = self._model.layout, self._model.runtime.outputs(X)
        return {x.name: z[:, x.columns] for x in layout.heads} if layout.has_heads else z

    @overload
    def activations(self, X: Any, layer: None = None) -> list[Array]: ...
    @overload
    def activations(self, X: Any, layer: int) -> Array: ...
    def activations(self, X: Any, layer: int | None = None) -> list[Array] | Array:
        """The values that each of the `hidden` layers gives, as in prediction.

        With `layer`, an index into `hidden`, it gives that layer's alone and runs no later one.
        """
        runtime, nodes = self._model.runtime, self._model.layout.nodes
        if layer is None:
            return runtime.nodes(runtime.matrix(X), nodes)
        if not nodes:
            raise ValueError("layer must be one of the hidden layers, and this network has none.")
        node = nodes[_checks.whole("layer", layer, least=-len(nodes), most=len(nodes) - 1)]
        return runtime.nodes(runtime.matrix(X), [node])[0]

    def loss(self, X: Any, y: Any, sample_weight: Any = None, *, head: str | None = None) -> float:
        """The mean cost, which is the negative log-likelihood, without penalties or dropout.

        With several heads it is their weighted sum on scaled targets, as in training. With `head`,
        it is that one's alone, in the units of y, over the rows that have its target.
        """
        model = self._model
        data = model.runtime.dataset(X, y, sample_weight)
        if head is not None:
            return measure(model, data, "loss", model.layout.head_named("head", head))
        return data.cost.reported(model.runtime.total_cost(data) / data.total_weight())

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The accuracy of a classifier, and R squared otherwise. With heads, a dict of them."""
        model = self._model
        data = model.runtime.dataset(X, y, sample_weight)
        return self._by_head(
            [
                measure(model, data, "accuracy" if x.output.is_classifier else "r2", x)
                for x in model.layout.heads
            ]
        )

    @classmethod
    def _from_file(cls, file: _io.ModelFile, cost: Any = None) -> Self:
        network = file.document["network"]
        if ("quantized" in network) != (cls._KIND == "QuantizedMLP"):
            raise ModelFileError(f"its network is not of the kind that it names, {cls._KIND}.")
        return cls._of(_io.from_record(network, file.arrays, cost=cost))

    def _to_file(self, optimizer: bool = True) -> _io.ModelFile:
        document, arrays = _io.to_record(self._model, _checks.flag("optimizer", optimizer))
        return _io.ModelFile({"model": self._KIND, "network": document}, arrays)

    def __sklearn_tags__(self) -> NoReturn:
        """scikit-learn's searches and pipelines ask this of an estimator, and an MLP is not one."""
        raise TypeError(
            "An MLP is not a scikit-learn estimator. For pipelines, searches and cross-validation, "
            "use MLPClassifier, MLPRegressor or the tabular estimators of fusemlp.sklearn."
        )

    def __getstate__(self) -> dict[str, Any]:
        """The file's bytes, and whatever of the user's a file cannot hold."""
        return {
            "file": self._to_file().to_bytes(),
            "parts": _io.unrecorded_parts(self._model.layout),
            "attributes": {name: x for name, x in vars(self).items() if name != "_model"},
        }

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # format 1: the record, and a CustomCost's function
            self._model = _io.from_record(*state[:2], cost=state[2])
            return
        document, arrays = _io.ModelFile.from_bytes(state["file"])
        self._model = _io.from_record(document["network"], arrays, **state["parts"])
        vars(self).update(state["attributes"])

    def __copy__(self) -> Self:
        """A model never shares its weights."""
        twin = self._of(Model(self._model.layout, self._model.state.seed))
        twin._model.copy_from(self._model)
        vars(twin).update(vars(self), _model=twin._model)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(
            (name, copy.deepcopy(x, memo)) for name, x in vars(self).items() if name != "_model"
        )
        return twin

    def _place_of(self, name: str) -> int:
        """Returns the index of the hidden layer that has a parameter. The output comes last."""
        group, place = name.split(".")[:2]
        return len(self.hidden) if group == "output" else int(place)

    def _summary(self, shapes: Mapping[str, Sequence[int]], notes: Mapping[int, str] = {}) -> str:
        """Returns a line for the whole, and one for each layer that ends in that layer's note."""
        counts: Counter[int] = Counter()
        for name, shape in shapes.items():
            counts[self._place_of(name)] += math.prod(shape)
        rows = [(_described(x), counts[i], notes.get(i, "")) for i, x in enumerate(self.hidden)]
        last, layout = len(self.hidden), self._model.layout
        for head in layout.heads:
            text = f"{head.name!r}: " * layout.has_heads + _described(head.output)
            text += ", fixed" * head.output.fixed
            text += f", weight {head.output.weight:g}" * (head.output.weight != 1)
            count = counts[last] * head.output.width // layout.width
            rows.append((text, count, notes.get(last, "")))
        room = min(max(len(text) for text, _, _ in rows), 72)
        lines = [
            f"  {x:{room}}  {count:>11,} parameters  {note}".rstrip() for x, count, note in rows
        ]
        title = f"{self._KIND}: {self.inputs:,} inputs, {counts.total():,} parameters, {self.dtype}"
        return "\n".join([title, *lines])
