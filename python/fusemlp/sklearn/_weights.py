"""Keeps the fitted network in step with `coefs_` and `intercepts_`."""

from __future__ import annotations

from operator import is_
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from .._io import ModelFile
from ..network import MLP
from ..outputs import Output
from . import _networks
from ._saving import Saved
from ._types import Array


class NetworkHolder(Saved):
    """An estimator whose `coefs_` and `intercepts_` are lists of views into its network.

    Writing into a view changes the network. If the user assigns other arrays, the next use
    builds a new network from those, so the arrays that were replaced keep their values.
    """

    coefs_: list[Array]
    intercepts_: list[Array]
    _network_attributes = ("_network", "coefs_", "intercepts_")
    _network: MLP | None = None
    _views: tuple[Array, ...] = ()

    def _output(self, width: int) -> Output:
        """Returns the output that suits the targets. Only a regressor uses `width`."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_") and hasattr(self, "intercepts_")

    def _is_bound(self) -> bool:
        """Returns whether `coefs_` and `intercepts_` still hold the network's views."""
        fitted = self.__dict__
        arrays = (*fitted.get("coefs_", ()), *fitted.get("intercepts_", ()))
        return len(arrays) == len(self._views) and all(map(is_, arrays, self._views))

    @property
    def network_(self) -> MLP:
        """The fitted `fusemlp.MLP`, which shares its weights with `coefs_` and `intercepts_`."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        if self._network is not None and self._is_bound():
            return self._network
        lists = self.coefs_, self.intercepts_
        net = self._rebuild()
        # The lists keep their identity, so a user who holds one can still set its items.
        for name, kept in zip(("coefs_", "intercepts_"), lists, strict=True):
            if type(kept) is list:
                kept[:] = getattr(self, name)
                setattr(self, name, kept)
        return net

    def _bind(self, net: MLP) -> MLP:
        weights, biases = list(net.weights), list(net.biases)
        self.__dict__.update(
            _network=net, _views=(*weights, *biases), coefs_=weights, intercepts_=biases
        )
        return net

    def _rebuild(self) -> MLP:
        """Builds a network from `coefs_`, `intercepts_` and the current parameters."""
        old = self._network
        inputs, *widths, outputs = _networks.sizes_of(self.coefs_)
        hidden = _networks.hidden_layers(widths, self.activation, self.dropout)
        dtype = self._dtype_for(np.asarray(self.coefs_[0]).dtype if old is None else old.dtype)
        inputs, output = getattr(self, "n_features_in_", inputs), self._output(outputs)
        return self._bind(
            _networks.network_with_weights(
                old, inputs, hidden, output, dtype, self.coefs_, self.intercepts_
            )
        )

    def _dtype_for(self, found: np.dtype[Any]) -> np.dtype[Any]:
        if self.dtype is not None:
            return np.dtype(self.dtype)
        return np.dtype(np.float32 if found == np.float32 else np.float64)

    def _apply_parameters(self, net: MLP) -> MLP:
        """Returns the network, rebuilt if the activation, dropout, loss or dtype has changed."""
        widths = _networks.widths_of(net.hidden)
        wanted = (
            _networks.hidden_layers(widths, self.activation, self.dropout),
            self._output(net.output.width),
            self._dtype_for(net.dtype),
        )
        return net if wanted == (net.hidden, net.output, net.dtype) else self._rebuild()

    def _has_networks(self) -> bool:
        return self._network is not None and self._is_bound()

    def _networks_file(self, optimizer: bool) -> ModelFile:
        return self.network_._to_file(optimizer)

    def _restore_networks(self, file: ModelFile) -> None:
        self._bind(MLP._from_file(file))

    def _state(self) -> dict[str, Any]:
        state = super()._state()
        if self._has_networks():
            state["coefs_"] = state["intercepts_"] = None
        for name in ("_views", "_generator", "_checked"):
            state.pop(name, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._network is not None and state.get("coefs_", ()) is None:
            self._bind(self._network)
