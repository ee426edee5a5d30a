"""The reference against finite differences, and against the engine's list of names."""

import numpy as np
import pytest
from scipy import stats

import fusemlp as fm
from cases import LAYERS, OUTPUTS, problem
from checks import assert_gradients_match_differences
from fusemlp import layers, reference
from fusemlp._engine import SLOTS, loader
from fusemlp._io import PARTS


def test_everything_in_the_engine_has_a_reference():
    assert set(reference.ACTIVATIONS) == set(loader.native.activations)
    assert set(reference.COSTS) == set(loader.native.costs)
    assert set(reference.RULES) == set(loader.native.optimizers) == set(SLOTS)
    kinds = [kind for kind in PARTS if issubclass(kind, layers.Layer)]
    assert reference.layers.apply.dispatch(object) not in map(
        reference.layers.apply.dispatch, kinds
    )


@pytest.mark.parametrize("name", LAYERS)
def test_layer_gradients_match_finite_differences(name):
    assert_gradients_match_differences(*problem(LAYERS[name]))


@pytest.mark.parametrize("name", OUTPUTS)
def test_cost_gradients_match_finite_differences(name):
    assert_gradients_match_differences(*problem([fm.Dense(6, "tanh")], OUTPUTS[name]))


def test_permutations_are_uniform():
    seen = [tuple(reference.random.permutation(4, 7, counter)) for counter in range(4800)]
    counts = np.unique(seen, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


def test_dropout_masks_have_the_rate_and_no_pattern():
    keeps = reference.random.dropout_keeps(3, (2000, 300), 0.3)
    assert keeps.mean() == pytest.approx(0.7, abs=0.002)
    between_columns = np.corrcoef(keeps.T) - np.eye(300)
    assert abs(between_columns).max() < 5.5 / np.sqrt(2000)
    between_rows = np.corrcoef(keeps[:300]) - np.eye(300)
    assert abs(between_rows).max() < 5.5 / np.sqrt(300)


def test_batch_norm_gradients_in_training_match_finite_differences():
    rng, layer = np.random.default_rng(0), fm.BatchNorm()
    x, direction, d_output = rng.normal(size=(3, 7, 4))
    parameters = {f"n.{key}": rng.random(4) for key in ("gain", "shift", "mean", "variance")}

    def apply(values):
        run = reference.layers.PassState(parameters, live_means=["n.mean"])
        return reference.layers.apply(layer, values, "n", run)

    change = apply(x + 1e-6 * direction)[0] - apply(x - 1e-6 * direction)[0]
    found = (apply(x)[1](d_output) * direction).sum()
    assert found == pytest.approx((change * d_output).sum() / 2e-6)
