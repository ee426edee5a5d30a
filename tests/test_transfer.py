"""Moving weights between models, and freezing them."""

import copy

import numpy as np
import pytest
import safetensors.numpy

import fusemlp as fm
from cases import EMBEDDINGS, LAYERS, assert_close, bits, problem
from isolation import memory_of

HIDDEN = [*EMBEDDINGS, fm.Dense(100, "prelu"), fm.Residual([fm.LayerNorm()])]


def test_a_state_dict_goes_through_safetensors_and_carries_the_whole_function():
    (net, X, _), (other, _, _) = problem(HIDDEN), problem(HIDDEN, seed=1)
    arrays = net.state_dict()
    assert list(arrays) == list(net.parameters)
    assert not any(np.shares_memory(arrays[name], x) for name, x in net.parameters.items())
    other.load_state_dict(safetensors.numpy.load(safetensors.numpy.save(arrays)))
    np.testing.assert_array_equal(other.predict_proba(X), net.predict_proba(X))


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda x: x.pop("output.bias"), r"lack \['output.bias'\]"),
        (lambda x: x.update(extra=1), r"have \['extra'\]"),
        (lambda x: x.update({"output.weight": x["output.weight"].T}), "output.weight must have"),
        (lambda x: x["output.bias"].fill(np.nan), "output.bias cannot be set to NaN"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, match):
    net, arrays = problem()[0], problem(seed=1)[0].state_dict()
    before = memory_of(net)
    change(arrays)
    with pytest.raises(ValueError, match=match):
        net.load_state_dict(arrays)
    assert memory_of(net) == before


def test_loaded_weights_are_what_an_averaged_fit_goes_on_from():
    net, X, y = problem()
    start = net.state_dict()
    net.fit(X, y, epochs=20, optimizer=fm.Adam(0.1), average=0.99)
    net.load_state_dict(start)
    net.fit(X, y, epochs=1, optimizer=fm.Adam(1e-9), average=0.5)
    assert_close(net.weights[0], start["hidden.0.weight"], "float32")


def test_copy_from_moves_every_parameter_its_share(dtype):
    net, other = problem(HIDDEN)[0], problem(HIDDEN, seed=1, dtype=dtype)[0]
    before = net.state_dict()
    net.copy_from(other, 0)
    net.copy_from(other, share=0.25)
    for name, theirs in other.parameters.items():
        assert_close(net.parameters[name], 0.75 * before[name] + 0.25 * theirs, "float32")
    net.copy_from(other)
    assert bits(net) == {
        name: x.astype(np.float32).tobytes() for name, x in other.parameters.items()
    }


def test_copy_from_stays_between_the_two_networks_at_the_ends_of_the_range(dtype):
    net, other = (fm.MLP(4, [], fm.Gaussian(), dtype=dtype) for _ in range(2))
    most, least = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    net.weights[0][:, 0], other.weights[0][:, 0] = [most, most, 0.1, 1], [most, -most, 0.1, least]
    net.copy_from(other, 0.3)
    assert net.weights[0][:, 0] == pytest.approx([most, 0.4 * most, 0.1, 0.7], rel=1e-6)
    assert net.weights[0][2] == other.weights[0][2]
    net.weights[0][0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        net.copy_from(other, 0.5)
    net.copy_from(other)  # A whole copy repairs it.
    assert bits(net) == bits(other)


def test_copy_from_refuses_what_does_not_fit():
    net, broken = problem()[0], problem()[0]
    broken.biases[0][0] = np.inf
    before = bits(net)
    for arguments, match in (
        ((problem([8])[0],), r"hidden.0.weight: this one has \(11, 9\)"),
        ((net, 2), "share"),
        ((net.state_dict(),), "needs an MLP"),
        ((broken, 0.1), "infinite"),
    ):
        with pytest.raises((ValueError, TypeError), match=match):
            net.copy_from(*arguments)
    assert bits(net) == before


def test_with_output_copies_the_hidden_layers_and_nothing_else():
    net, X, y = problem(HIDDEN, dtype="float64", threads=3)
    X[:, -3:] = 0
    net.fit(X, y, epochs=1)
    before, new = memory_of(net), net.with_output(fm.Gaussian(learn_scale=True))
    assert (new.dtype, new.threads, new.steps_trained, new.output.width) == (net.dtype, 3, 0, 2)
    np.testing.assert_array_equal(new.activations(X, -1), net.activations(X, -1))
    new.fit(X, y, epochs=1)
    assert memory_of(net) == before


@pytest.mark.parametrize("batch_size", [8, 37])
def test_frozen_parameters_keep_their_bits_under_every_setting(batch_size):
    net, X, y = problem([9] * 11 + [fm.Residual([fm.LayerNorm(), 9])])
    settings = {"l1": 0.1, "l2": 0.1, "weight_decay": 1.0, "average": 0.9, "batch_size": batch_size}
    net.fit(X, y, epochs=1, **settings)
    before = bits(net)
    net.fit(
        X,
        y,
        epochs=1,
        freeze=["hidden.1", "hidden.11.0", "output.weight"],
        max_norm=0.5,
        **settings,
    )
    kept = {name for name, x in bits(net).items() if x == before[name]}
    assert kept == {
        "hidden.1.weight",
        "hidden.1.bias",
        "hidden.11.0.gain",
        "hidden.11.0.shift",
        "output.weight",
    }
    with pytest.raises(ValueError, match="no parameter to train"):
        net.fit(X, y, freeze=["hidden", "output"])


def test_one_layers_activations_are_those_in_the_list():
    net, X, _ = problem(LAYERS["residual"] + LAYERS["maxout"])
    for index, wanted in enumerate(net.activations(X)):
        np.testing.assert_array_equal(net.activations(X, layer=index), wanted)
    with pytest.raises(ValueError, match="layer must be at most 5"):
        net.activations(X, layer=6)


def test_a_layer_without_a_bias_has_none_to_train_or_set():
    net, X, y = problem([fm.Dense(9, bias=False)], fm.Gaussian(bias=False))
    net.fit(X, y + 1, optimizer=fm.SGD(0.1))
    assert list(net.parameters) == ["hidden.0.weight", "output.weight"]
    assert net.predict(np.zeros((1, 11))) == 0
    assert net.hidden != (fm.Dense(9),)
    net.biases = copy.deepcopy(net.gradients(X, y).biases)
    with pytest.raises(ValueError, match="bias=False"):
        net.biases = [np.ones(9), np.ones(1)]
    assert not fm.MLP(1, [], fm.Gaussian(bias=True)).biases[0].any()


def test_resetting_the_optimizer_equals_a_file_without_it(tmp_path):
    net, X, y = problem()
    net.fit(X, y, average=0.9, optimizer=fm.Adam(fm.OnPlateau(0.01)))
    net.save(tmp_path / "net", optimizer=False)
    net.reset_optimizer()
    assert memory_of(net) == memory_of(fm.load(tmp_path / "net"))
