"""Bounds on parameters, in fit and in a Trainer."""

import numpy as np
import pytest

import fusemlp as fm
from cases import bits

X = np.random.default_rng(0).uniform(-1, 1, (200, 3))
Y = np.sin(6 * X).sum(axis=1)


def gridded(**settings):
    hidden = [fm.GridEmbedding(3, 2, (4, 9)), fm.Dense(20, "tanh")]
    return fm.MLP(3, hidden, fm.Gaussian(), seed=0, standardize=False, **settings)


def test_only_the_named_columns_of_a_grid_ascend_at_any_thread_count(dtype):
    nets = [gridded(threads=x, dtype=dtype) for x in (1, 3)]
    for net in nets:
        net.fit(X, Y, epochs=3, bounds={"hidden.0": fm.Ascending([0, 2])})
    assert bits(nets[0]) == bits(nets[1])
    for level in range(2):
        rises = np.diff(net.parameters[f"hidden.0.grid{level}.weight"].reshape(-1, 2, 3), axis=0)
        assert (rises.min(axis=(0, 1)) >= 0).tolist() == [True, False, True]


def test_a_trainer_bounds_each_network_by_its_own_names():
    nets = [gridded(), gridded()]
    trainer = fm.Trainer(nets, bounds={"output": (0, None), "1.output": (None, 0)})
    trainer.backward(trainer.forward([X, X]))
    trainer.update()
    assert nets[0].weights[-1].min() == 0 == nets[1].weights[-1].max()


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((0, 1), "must be a dict"),
        ({"output": 0}, "a lower and an upper bound"),
        ({"output": (1, 0)}, "no finite value"),
        ({"output": (np.nan, 0)}, "no finite value"),
        ({"last": (0, 1)}, "'last', which is not a layer"),
        ({"hidden.1.bias": ([0, 0], 1)}, r"shape \(2,\), but hidden.1.bias has \(20,\)"),
        ({"hidden.1": fm.Ascending([0])}, "needs a GridEmbedding"),
        ({"hidden.0": fm.Ascending([3])}, "needs a GridEmbedding"),
    ],
)
def test_bad_bounds_are_refused_and_change_nothing(bounds, message):
    before = bits(net := gridded())
    with pytest.raises((TypeError, ValueError), match=message):
        net.fit(X, Y, epochs=1, bounds=bounds)
    assert bits(net) == before
