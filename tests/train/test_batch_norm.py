"""BatchNorm in training, and folded for serving."""

import copy

import numpy as np
import pytest
import scipy.sparse

import fusemlp as fm
from cases import LAYERS, assert_all_close, assert_close, bits, onnx_session, problem
from checks import assert_matches_reference
from fusemlp._io import folded

HIDDEN = [fm.Dense(21, "identity"), fm.BatchNorm(0.2), fm.Activation("relu"), 9, fm.BatchNorm()]


def in_pytorch(net):
    """Returns the same network as a module, and each of its arrays by fusemlp's name."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    parts = [nn.Linear(11, 21), nn.BatchNorm1d(21, momentum=0.2), nn.ReLU(), nn.Linear(21, 9)]
    module = nn.Sequential(*parts, nn.ReLU(), nn.BatchNorm1d(9), nn.Linear(9, 5)).double()
    arrays = {}
    for name, at in {"hidden.0": 0, "hidden.3": 3, "output": 6}.items():
        arrays |= {f"{name}.weight": module[at].weight.T, f"{name}.bias": module[at].bias}
    for name, x in {"hidden.1": module[1], "hidden.4": module[5]}.items():
        own = {"gain": x.weight, "shift": x.bias, "mean": x.running_mean, "variance": x.running_var}
        arrays |= {f"{name}.{key}": value for key, value in own.items()}
    arrays = {name: x.detach().numpy() for name, x in arrays.items()}
    for name, array in arrays.items():
        array[...] = net.parameters[name]
    return torch, module, arrays


@pytest.mark.parametrize("way", ["fit", "step", "accumulated"])
def test_it_matches_pytorch_step_for_step(way):
    net, X, y = problem(HIDDEN, rows=120, dtype="float64", standardize=False)
    torch, module, arrays = in_pytorch(net)
    theirs, optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9), fm.SGD(0.1, 0.9)
    trainer = fm.Trainer(net, optimizer, clip_norm=0.5)
    for rows in np.split(np.arange(120), 3):
        theirs.zero_grad()
        for part in np.split(rows, 4) if way == "accumulated" else [rows]:
            z = module(torch.tensor(X[part]).double())
            z.retain_grad()
            torch.nn.functional.cross_entropy(z, torch.tensor(y[part])).backward()
            if way == "accumulated":
                assert_close(trainer.forward(X[part]), z.detach().numpy(), "float64")
                trainer.backward(z.grad.numpy())
        norm = torch.cat([x.grad.ravel() for x in module.parameters()]).norm()
        for x in module.parameters():
            x.grad *= min(1, 0.5 / norm)
        theirs.step()
        if way == "fit":
            net.fit(X[rows], y[rows], epochs=1, optimizer=optimizer, clip_norm=0.5)
        elif way == "step":
            trainer.step(X[rows], y[rows])
        trainer.update()
        assert_all_close(dict(net.parameters), arrays, "float64")
    wanted = module.eval()(torch.tensor(X).double()).detach().numpy()
    assert_close(net.linear_outputs(X), wanted, "float64")


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fm.Adam(0.01, epsilon=1e-3), "weight_decay": 0.1, "clip_norm": 0.3},
        {"average": 0.8, "max_norm": 0.7},
        {"freeze": ["hidden.1"]},
        {"freeze": ["hidden.0", "hidden.1.gain", "hidden.1.shift"]},
        {"freeze": ["hidden.4.mean", "hidden.4.variance"]},
        {"batch_size": 600},
        {"batch_size": 100},
    ],
)
def test_it_matches_the_reference(settings):
    assert_matches_reference(*problem(HIDDEN, rows=601, dtype="float64"), **settings)


@pytest.mark.parametrize("name", ["batch_norm", "projection"])
def test_averaging_measures_the_statistics_within_skips_and_with_dropout(name):
    hidden = [9, fm.Dropout(0.5), fm.Concat([fm.BatchNorm(), *LAYERS[name]])]
    assert_matches_reference(*problem(hidden, rows=90, dtype="float64"), average=0.7)


@pytest.mark.parametrize("settings", [{}, {"epochs": 40, "average": 0.9}])
def test_dropout_before_it_does_not_inflate_the_predictions(settings):
    _, X, _ = problem(rows=1000)
    net = fm.MLP(11, [64, fm.Dropout(0.5), fm.BatchNorm()] * 2, fm.Gaussian(), seed=0)
    net.fit(X, X[:, 0], **settings)
    assert net.predict(X).std() < 1.1
    assert net.score(X, X[:, 0]) > 0.85


def test_inputs_are_centred_for_a_layer_whose_bias_it_replaces():
    _, X, _ = problem(rows=1000)
    X[:, 0], X[:, 1], y = 2020 + 3 * X[:, 0], 7, X[:, 0].copy()
    block = [fm.Dense(32, "identity", bias=False), fm.BatchNorm(), fm.Activation("relu")]
    net = fm.MLP(11, block * 2, fm.Gaussian(), seed=0)
    net.fit(X, y, epochs=30)
    assert net.score(X, y) > 0.9
    np.testing.assert_allclose(net.predict(X + 5 * np.eye(11)[1]), net.predict(X), atol=1e-4)


def test_results_do_not_depend_on_the_threads(engine):
    engine.set_thread_policy(2)
    found = []
    for threads in (1, 2, 5):
        net, X, y = problem([300, *LAYERS["batch_norm"]], rows=250, threads=threads)
        net.fit(X, y, epochs=4, batch_size=77)
        found.append(bits(net))
    assert found[0] == found[1] == found[2]


def test_a_frozen_layer_keeps_its_statistics():
    net, X, y = problem(HIDDEN)
    before = bits(net)
    net.fit(X, y, freeze=["hidden.1"], average=0.9)
    changed = {name for name, values in bits(net).items() if values != before[name]}
    assert changed == {name for name in before if not name.startswith("hidden.1.")}
    with pytest.raises(ValueError, match="both of 'hidden.1.mean' and 'hidden.1.variance'"):
        net.fit(X, y, freeze=["hidden.1.mean"])


def test_a_last_row_joins_the_batch_before():
    (net, X, y), (twin, _, _) = (problem(HIDDEN, rows=33, standardize=False) for _ in range(2))
    net.fit(X, y, epochs=1, batch_size=16, shuffle=False)
    trainer = fm.Trainer(twin)
    trainer.step(X[:16], y[:16])
    trainer.step(X[16:], y[16:])
    assert net.steps_trained == 2
    assert_close(net.linear_outputs(X), twin.linear_outputs(X), "float32", 100)


def test_rows_without_weight_do_not_reach_the_statistics():
    (net, X, y), (twin, _, _) = (problem(HIDDEN, standardize=False) for _ in range(2))
    X[:7] += 50
    net.fit(X, y, sample_weight=np.arange(37) >= 7, epochs=3, batch_size=8, optimizer=fm.SGD(0.1))
    twin.fit(X[7:], y[7:], epochs=3, batch_size=8, optimizer=fm.SGD(0.1))
    assert bits(net) == bits(twin)


def test_a_step_on_one_row_uses_the_running_statistics_and_keeps_them():
    net, X, y = problem(HIDDEN, dtype="float64")
    before, gradients = net.state_dict(), net.gradients(X[:1], y[:1]).parameters
    fm.Trainer(net, fm.SGD(0.1)).step(X[:1], y[:1])
    wanted = {name: before[name] - 0.1 * gradients[name] for name in before}
    assert_all_close(net.state_dict(), wanted, "float64")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"batch_size": 1}, "at least 2 rows"), ({"optimizer": fm.LBFGS()}, "freeze the layer")],
)
def test_a_fit_that_could_not_learn_the_statistics_is_refused(settings, message):
    net, X, y = problem(HIDDEN)
    with pytest.raises(ValueError, match=message):
        net.fit(X, y, epochs=1, **settings)
    net.fit(X, y, epochs=1, freeze=["hidden.1", "hidden.4"], **settings)


def test_only_a_successful_update_changes_the_statistics():
    net, X, y = problem(HIDDEN, standardize=False)
    trainer, before = fm.Trainer(net), bits(net)
    trainer.backward(trainer.forward(X))
    trainer.clear()
    trainer.update()
    net.gradients(X, y)
    with pytest.raises(fm.DivergenceError):
        trainer.step(X * 1e25, y)
    assert bits(net) == before


@pytest.mark.parametrize("settings", [{}, {"average": 0.9}, {"optimizer": fm.SOAP()}])
def test_training_resumes_from_a_file_to_the_bit(settings, tmp_path):
    net, X, y = problem(HIDDEN, rows=65)
    whole = copy.copy(net)
    whole.fit(X, y, epochs=4, batch_size=16, **settings)
    net.fit(X, y, epochs=2, batch_size=16, **settings)
    net.save(tmp_path / "net")
    net = fm.load(tmp_path / "net")
    net.fit(X, y, epochs=2, batch_size=16, **settings)
    assert bits(net) == bits(whole)


@pytest.mark.parametrize("settings", [{"epochs": 2, "average": 0.99}, {"validation": 0.2}])
def test_averaged_and_automatic_fits_measure_the_statistics_of_their_weights(settings):
    _, X, y = problem(rows=500)
    net = fm.MLP(
        11, [fm.Dense(8, "identity", bias=30.0), fm.BatchNorm()], fm.Categorical(5), seed=0
    )
    net.fit(X, y, **settings)
    values = net.activations(X, 0)
    np.testing.assert_allclose(net.parameters["hidden.1.mean"], values.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(net.parameters["hidden.1.variance"], values.var(axis=0), rtol=0.15)


@pytest.mark.parametrize("first", [[], [fm.BatchNorm()]])
def test_sparse_rows_train_as_dense_ones(first):
    (net, X, y), (twin, _, _) = (problem(first + HIDDEN, density=0.3) for _ in range(2))
    net.fit(X, y, epochs=2, optimizer=fm.SGD(0.1), average=0.5)
    twin.fit(scipy.sparse.csr_array(X), y, epochs=2, optimizer=fm.SGD(0.1), average=0.5)
    assert_all_close(dict(net.parameters), dict(twin.parameters), "float32")


def test_serving_folds_the_layers_into_their_neighbours(tmp_path):
    net, X, y = problem([*HIDDEN, fm.Dropout(0.1), fm.Residual(HIDDEN[:3], shortcut=HIDDEN[:2])])
    net.fit(X, y, epochs=30)
    inner = fm.Residual([21], shortcut=[fm.Dense(21, "identity")])
    kept = (fm.Dense(21), fm.Dense(9), fm.BatchNorm(), fm.Dropout(0.1), inner)
    assert folded(net._model).layout.hidden == kept
    net.to_onnx(path := tmp_path / "net.onnx")
    assert_close(onnx_session(path).run(None, {"X": X})[0], net.predict_proba(X), "float32")
    quantized = problem(HIDDEN)[0].quantize()
    assert quantized.hidden == (fm.Dense(21), fm.Dense(9))
