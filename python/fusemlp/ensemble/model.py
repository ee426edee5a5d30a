"""The public class of an ensemble."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NoReturn, Self

import numpy as np

from .. import _checks, _io
from .._data import Array, squeeze
from .._engine import EnsembleModel, HeadSlice, MemberColumns, Quantity, TargetScaler, special
from ..distributions import Distribution
from ..distributions.ensemble import mixture_of, mixture_of_classes
from ..metrics import MetricSums
from ..network import MLP
from ..outputs import Bounded, Categorical, Gaussian, Output, Quantile, output_of
from ..serving import Predictor, QuantizedMLP, by_head, check_has_classes, probabilities_of
from .alignment import aligned
from .records import networks_file, networks_in

_OWN_ATTRIBUTES = ("_nets", "_model", "_direct", "_linear", "_gives_labels")


def _checked_nets(given: Any) -> list[Predictor]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping | Set):
        raise TypeError(f"nets must be a list of networks, not {type(given).__name__}.")
    nets = list(given)
    for number, net in enumerate(nets):
        if not isinstance(net, Predictor):
            cure = " List its members instead." if isinstance(net, Ensemble) else ""
            raise TypeError(
                f"nets[{number}] must be an MLP or a QuantizedMLP, not {type(net).__name__}.{cure}"
            )
    return nets


def _without_optimizer(net: Predictor) -> Predictor:
    """Returns a copy that only has what prediction needs."""
    twin = copy.copy(net)
    twin._model.state = twin._model.state.without_optimizer()
    return twin


def _labels(output: Output, probabilities: Array) -> Array:
    if math.isnan(probabilities.max()):
        special.refuse_nan_outputs()
    if isinstance(output, Categorical):
        return output.with_labels(probabilities.argmax(axis=1))
    return (probabilities > 0.5).astype(np.int64)


def _score(output: Output, mean: Array, y: Array, weights: Array) -> float:
    """Returns the accuracy of mean probabilities, or the R squared of mean predictions."""
    if not weights.any():
        return math.nan  # no row has this head's target
    z = mean.reshape(len(mean), -1)
    if output.is_classifier:
        # These logits decide each label as the probabilities do.
        metric, z = "accuracy", z if isinstance(output, Categorical) else z - 0.5
    else:
        if isinstance(output, Quantile):
            levels = np.array(output.levels)
            z = z.reshape(len(z), len(levels), -1)[:, abs(levels - 0.5).argmin()]
        metric, output = "r2", Gaussian(z.shape[1])
    return MetricSums.of(output, TargetScaler(), [metric], z, y, weights).value(metric)


class Ensemble:
    """Several networks as one model, which predicts their weighted mean in one compiled call.

    The ensemble holds copies, so training a network afterwards does not change it. All its real
    results are float64.

    Parameters
    ----------
    nets : list of MLP or QuantizedMLP
        They take the same inputs, and have outputs of one kind and size. Their hidden layers,
        scalings and dtypes may differ. So may the order of their labelled columns, classes and
        heads, in which case the ensemble has the first network's. Targets must have one order.
    weights : list of float, optional
        One for each network, not negative. Only the ratios matter. The default is equal weights.
    """

    __module__ = "fusemlp"  # which is what pickles name
    _KIND = "Ensemble"

    def __init__(self, nets: Iterable[MLP | QuantizedMLP], weights: Any = None) -> None:
        self._hold([_without_optimizer(net) for net in _checked_nets(nets)], weights)

    @classmethod
    def _sharing(cls, nets: Sequence[Predictor], weights: Any = None) -> Self:
        """Returns an ensemble of those very networks, which follows changes to their weights."""
        ensemble = cls.__new__(cls)
        ensemble._hold(nets, weights)
        return ensemble

    def _hold(self, nets: Sequence[Predictor], weights: Any) -> None:
        self._nets, self._model = tuple(nets), aligned([x._model for x in nets], weights)
        output, count = self.output, len(nets)
        # The engine can average probabilities, and predictions that are the first linear outputs.
        self._direct: MemberColumns | None = None
        self._gives_labels = output.is_classifier
        if output.is_classifier:
            orders = [x.outputs or range(output.width) for x in self._model.alignments]
            self._direct = self._model.compiled(Quantity.PROBABILITIES, orders)
        elif not output.named_heads and all(
            type(x.output).point_estimate is Output.point_estimate for x in nets
        ):
            first = range(output.engine_cost.target_width)
            self._direct = self._model.compiled(Quantity.NODES, [first] * count)

    @functools.cached_property
    def _linear(self) -> MemberColumns:
        return self._model.compiled(Quantity.NODES, [range(self.output.width)] * len(self))

    def __len__(self) -> int:
        return len(self._nets)

    @property
    def members(self) -> list[Any]:
        """New copies of the networks. Changing one does not change the ensemble."""
        return [copy.copy(net) for net in self._nets]

    @property
    def weights(self) -> Array:
        """Each member's weight, as a read-only array whose sum is 1."""
        return self._model.weights.view()

    @property
    def inputs(self) -> int:
        """The number of columns of X."""
        return self._model.layout.inputs

    @property
    def output(self) -> Output:
        """The first member's output, which gives the order of the classes and of the heads."""
        return output_of(self._model.layout)

    @property
    def columns(self) -> tuple[Any, ...] | None:
        """The labels by which frames are matched, in the order that an array's columns have."""
        return self._model.columns

    @property
    def threads(self) -> int:
        """The most threads to use. At first it is the first member's. It is not saved."""
        return self._nets[0].threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        for net in self._nets:
            net.threads = count

    def _in_user_units(self, z: Array) -> Array:
        """Finishes the members' linear outputs in place, and puts them in the ensemble's order."""
        members = zip(z, self._model.models, self._model.alignments, strict=True)
        for own, model, (_, order) in members:
            model.runtime.conversion.soft_outputs(own)
            if order is not None:
                own[:] = own[:, order]
        return z

    def _estimates(self, head: HeadSlice, z: Array) -> Array:
        """Returns each member's probabilities or predictions for one head."""
        z = z[:, :, head.columns]
        if head.output.is_classifier:
            return probabilities_of(head.output, z)
        outputs = [x.output for x in self._model.heads_like(head)]
        if outputs.count(head.output) == len(outputs):
            found = head.output.point_estimate(z.reshape(-1, z.shape[2]))
            return found.reshape(*z.shape[:2], *found.shape[1:])
        return np.stack([x.point_estimate(own) for x, own in zip(outputs, z, strict=True)])

    def _means(self, X: Any) -> list[Array]:
        """Returns each head's mean probabilities or predictions."""
        heads = self._model.layout.heads
        if self._direct is not None:
            mean = self._direct.mean(X)
            return [mean if isinstance(heads[0].output, Categorical) else squeeze(mean)]
        linear = self._linear

        def means(z: Array) -> list[Array]:
            z = self._in_user_units(z)
            return [linear.mean_of(self._estimates(head, z)) for head in heads]

        return linear.each(X, means, axis=0)

    def _mean_of(self, function: Callable[[Array], Array], X: Any) -> Array:
        """Returns the weighted mean of function() of the members' linear outputs."""
        linear = self._linear
        return linear.each(X, lambda z: [linear.mean_of(function(self._in_user_units(z)))], 0)[0]

    def predict(self, X: Any) -> Any:
        """The weighted mean of the members' predictions, or the label that their mean favours.

        With several heads, this and the other predictions are dicts.
        """
        if self._direct is not None and not self._gives_labels:
            return squeeze(self._direct.mean(X))
        layout = self._model.layout
        means = zip(layout.heads, self._means(X), strict=True)
        return by_head(
            layout,
            [_labels(x.output, mean) if x.output.is_classifier else mean for x, mean in means],
        )

    def predict_proba(self, X: Any) -> Any:
        """The weighted mean of the members' probabilities, for Categorical and Bernoulli outputs.

        With several heads, the dict has only those of these two kinds.
        """
        layout = self._model.layout
        if self._gives_labels:
            return self._means(X)[0]
        check_has_classes(layout)
        means = zip(layout.heads, self._means(X), strict=True)
        return {head.name: mean for head, mean in means if head.output.is_classifier}

    def predict_members(self, X: Any) -> Any:
        """(members, rows, ...): each member's `predict`, or a classifier's `predict_proba`."""
        layout = self._model.layout
        if self._direct is not None:
            (found,) = self._direct.each(X)
            return found if isinstance(layout.output, Categorical) else squeeze(found)

        def estimates(z: Array) -> list[Array]:
            z = self._in_user_units(z)
            return [self._estimates(head, z) for head in layout.heads]

        return by_head(layout, self._linear.each(X, estimates))

    def linear_outputs(self, X: Any) -> Any:
        """(members, rows, output.width): each member's `linear_outputs`."""
        layout, z = self._model.layout, self._in_user_units(self._linear.each(X)[0])
        return by_head(layout, [z[:, :, x.columns] for x in layout.heads])

    def predict_distribution(self, X: Any) -> Any:
        """The mixture of the members' distributions, whose spread includes their disagreement.

        For a `Quantile` output it has the means of the members' quantiles. With several heads, the
        dict leaves out `Bounded` ones, which have no distribution.
        """
        layout, z = self._model.layout, self._in_user_units(self._linear.each(X)[0])
        heads = [x for x in layout.heads if not isinstance(x.output, Bounded)] or layout.heads
        found = {x.name: self._distribution(x, z[:, :, x.columns]) for x in heads}
        return found if layout.has_heads else found[""]

    def _distribution(self, head: HeadSlice, z: Array) -> Distribution:
        if isinstance(head.output, Categorical):
            mixture = mixture_of_classes(z, self.weights, head.output.class_labels)
        else:
            members = zip(self._nets, self._model.heads_like(head), z, strict=True)
            each = [net._distribution(x, np.ascontiguousarray(own)) for net, x, own in members]
            mixture = mixture_of(each, self.weights)
        mixture._columns = self._model.target_labels(head)
        return mixture

    def jacobian(self, X: Any) -> Any:
        """(rows, outputs, inputs): the derivatives of `predict`, or of `predict_proba`."""
        model, totals = self._model, dict[str, Array]()
        self._check_has_derivatives()
        inputs = model.matrix(X)
        if any(x.inputs for x in model.alignments):
            inputs.check_finite()  # A member would name the column by its own order.
        for number in np.flatnonzero(model.weights).tolist():
            net, (by_input, by_output) = self._nets[number], model.alignments[number]
            assert isinstance(net, MLP)
            found = net.jacobian(model.rows_of(number, inputs))
            for head in model.layout.heads:
                own = found[head.name] if head.name else found
                if by_output is not None and isinstance(head.output, Categorical):
                    places = np.array(by_output[head.columns])
                    own = own[:, places - places.min()]
                if by_input is not None:
                    own = own[:, :, np.argsort(by_input)]
                term = own.astype(np.float64, copy=False)
                term *= model.weights[number]
                if (total := totals.setdefault(head.name, term)) is not term:
                    total += term
        return by_head(model.layout, list(totals.values()))

    def _check_has_derivatives(self) -> None:
        for number, net in enumerate(self._nets):
            if not isinstance(net, MLP):
                raise TypeError(
                    f"Member {number} is a QuantizedMLP, which has no derivatives. For a Jacobian, "
                    "make the ensemble from the networks that were not quantized."
                )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """The accuracy of a classifier, and R squared otherwise. With heads, a dict of them."""
        data = self._model.dataset(X, y, sample_weight)
        layout, inputs, scores = self._model.layout, data.inputs, []
        for head, mean in zip(layout.heads, self._means(inputs.given(slice(None))), strict=True):
            own = data.of_head(head.number)
            weights = np.ones(inputs.rows) if own.sample_weight is None else own.sample_weight
            scores.append(_score(head.output, *map(own.used, (mean, own.given, weights))))
        return by_head(layout, scores)

    def save(self, path: _io.Path) -> None:
        """Writes all the members to one safetensors file, atomically, for `fusemlp.load`."""
        self._to_file().write(path)

    def _for_export(self) -> EnsembleModel:
        return self._model.with_models([_io.folded(x) for x in self._model.models])

    def to_onnx(self, path: _io.Path, *, dtype: Any = "float32") -> None:
        """Writes one ONNX graph with the input `X`, as `MLP.to_onnx` does.

        Its outputs are `prediction` and, before that for a classifier, `probabilities`.
        """
        _io.export_onnx(self._for_export(), path, dtype)

    def to_c(
        self, path: _io.Path, name: str = "model", *, jacobian: bool = False, dtype: Any = None
    ) -> None:
        """Writes C99 with one function for the whole ensemble, as `MLP.to_c` does for a network.

        By default all the layers are in float64 if any member is.
        """
        from .._io.c import export_c

        if _checks.flag("jacobian", jacobian):
            self._check_has_derivatives()
        export_c(self._for_export(), path, name, jacobian, dtype)

    def _to_file(self) -> _io.ModelFile:
        document, arrays = networks_file({"members": self._nets})
        document |= {"model": self._KIND, "weights": self.weights.tolist()}
        return _io.ModelFile(document, arrays)

    @classmethod
    def _from_file(cls, file: _io.ModelFile, cost: Any = None) -> Self:
        parts = [{"cost": cost}] * len(file.document["networks"]["members"])
        return cls._sharing(networks_in(file, "members", parts), file.document["weights"])

    def __sklearn_tags__(self) -> NoReturn:
        raise TypeError(
            "An Ensemble is not a scikit-learn estimator. For pipelines, searches and "
            "cross-validation, use the estimators of fusemlp.sklearn."
        )

    def _user_attributes(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __getstate__(self) -> dict[str, Any]:
        """The file's bytes, and whatever of the user's a file cannot hold."""
        return {
            "file": self._to_file().to_bytes(),
            "parts": [_io.unrecorded_parts(x.layout) for x in self._model.models],
            "attributes": self._user_attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        file = _io.ModelFile.from_bytes(state["file"])
        self._hold(networks_in(file, "members", state["parts"]), file.document["weights"])
        vars(self).update(state["attributes"])

    def __copy__(self) -> Self:
        twin = self._sharing(self.members, self.weights)
        vars(twin).update(self._user_attributes())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self._user_attributes(), memo))
        return twin

    def __repr__(self) -> str:
        lines = [f"Ensemble: {len(self):,} members, {self.inputs:,} inputs, {self.output!r}"]
        for net, weight in zip(self._nets, self.weights, strict=True):
            lines.append(f"  weight {weight:<9.3g} {repr(net).splitlines()[0]}")
        return "\n".join(lines)
