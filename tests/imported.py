"""Checks of an imported network that may have BatchNorm layers."""

import functools
from unittest import mock

import cases
import fusemlp as fm


def statistics_of(net):
    return [x for x in net.parameters if x.endswith((".mean", ".variance"))]


def assert_imported(net, X, outputs):
    """As in `cases`, with BatchNorm's statistics frozen, since they are not those of the rows."""
    fit = functools.partialmethod(fm.MLP.fit, freeze=statistics_of(net))
    with mock.patch.object(fm.MLP, "fit", fit):
        cases.assert_imported(net, X, outputs)
