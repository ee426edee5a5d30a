"""Building a model, and looking inside it."""

import copy

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_all_close, bits, problem


@pytest.mark.parametrize(
    ("layer", "factor"), [(fm.Dense(100, "tanh"), 1), (fm.Dense(100, "sigmoid"), 4)]
)
def test_glorot_weights_are_uniform_within_their_limit(layer, factor):
    net = fm.MLP(200, [layer], fm.Gaussian(), seed=0)
    limit = factor * np.sqrt(6 / 300)
    assert 0.999 * limit < abs(net.weights[0]).max() <= limit * (1 + 1e-6)
    assert net.weights[0].std() == pytest.approx(limit / np.sqrt(3), rel=0.02)
    assert not net.biases[0].any()


def test_rectifiers_and_outputs_start_uniform_by_their_fan_in():
    net = fm.MLP(200, [400], fm.Gaussian(50), seed=0)
    for values, fan_in in ((net.weights[0], 200), (net.biases[0], 200), (net.weights[1], 400)):
        assert 0.97 < abs(values).max() * fan_in**0.5 <= 1 + 1e-6
    assert not net.biases[1].any()


def test_named_initial_weights_come_with_biases_of_zero():
    net = fm.MLP(200, [fm.Dense(100, init="he")], fm.Gaussian(), seed=0)
    assert net.weights[0].var() == pytest.approx(2 / 200, rel=0.03)
    assert not net.biases[0].any()


def test_initial_values_can_be_given_and_solve_xor():
    hidden = fm.Dense(2, init=1.0, bias=[0, -1])
    net = fm.MLP(2, [hidden], fm.Gaussian(init=lambda rng, shape: [[1], [-2]]))
    assert net.predict([[0, 0], [0, 1], [1, 0], [1, 1]]).tolist() == [0, 1, 1, 0]
    assert net.activations([[1, 1]])[0].tolist() == [[2, 1]]


def test_the_seed_fixes_the_model_and_is_drawn_if_left_out():
    first, second = (fm.MLP(3, [4], fm.Gaussian()) for _ in range(2))
    assert bits(first) != bits(second)
    assert bits(fm.MLP(3, [4], fm.Gaussian(), seed=first.seed)) == bits(first)


def test_every_way_of_setting_weights_takes_effect():
    net = fm.MLP(1, [], fm.Gaussian(init=1.0))
    view = net.weights[0]
    net.weights[0] *= 2
    net.parameters["output.weight"] *= 3
    net.biases[0] = [1]
    assert net.predict([[1]]) == 7
    net.weights = [[[4]]]
    net.parameters["output.bias"] = [5]
    assert net.predict([[1]]) == 9
    net.fit([[1]], [0])
    assert view == net.weights[0] != 4


def test_weights_are_set_all_or_not_at_all():
    net, _, _ = problem()
    before = bits(net)
    for last, match in ((np.zeros((5, 9)), "shapes"), (np.full((9, 5), np.nan), "NaN")):
        with pytest.raises(ValueError, match=match):
            net.weights = [np.zeros((11, 9)), last]
    assert bits(net) == before


def test_deep_copies_of_weights_do_not_change_in_training():
    net, X, y = problem()
    weights, parameters = copy.deepcopy(net.weights), copy.deepcopy(net.parameters)
    net.fit(X, y)
    assert (weights[0] == parameters["hidden.0.weight"]).all()
    assert (weights[0] != net.weights[0]).any()


def test_gradients_with_penalties_are_the_step_that_sgd_takes():
    net, X, y = problem(dtype="float64")
    found = net.gradients(X, y, l1=0.01, l2=0.1)
    penalty = sum(0.01 * abs(w).sum() + 0.1 * (w**2).sum() for w in net.weights)
    assert found.objective == pytest.approx(net.loss(X, y) + penalty)
    wanted = {name: net.parameters[name] - slope for name, slope in found.parameters.items()}
    net.fit(X, y, epochs=1, optimizer=fm.SGD(1), l1=0.01, l2=0.1)
    assert_all_close(dict(net.parameters), wanted, "float64")


def test_the_input_gradient_of_a_linear_output_is_its_weights():
    net, X, _ = problem([])
    np.testing.assert_allclose(net.input_gradients(X, output=3)[5], net.weights[0][:, 3])
    with pytest.raises(ValueError, match="either y"):
        net.input_gradients(X)


def test_repr_shows_each_layer_with_its_parameter_count():
    hidden = [500, fm.Dropout(0.5), fm.Residual([fm.LayerNorm()])]
    lines = repr(fm.MLP(784, hidden, fm.Categorical(10))).splitlines()
    assert lines[0] == "MLP: 784 inputs, 398,510 parameters, float32"
    assert [line.split()[-2] for line in lines[1:]] == ["392,500", "0", "1,000", "5,010"]
    assert "Dense(units=500, activation='relu')" in lines[1]


def test_scikit_learns_tools_point_to_the_estimators():
    selection = pytest.importorskip("sklearn.model_selection")
    with pytest.raises(TypeError, match="fusemlp.sklearn"):
        selection.cross_val_score(fm.MLP(2, [], fm.Gaussian()), np.eye(8, 2), np.arange(8), cv=2)
