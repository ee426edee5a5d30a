"""Several heads on one body: their cost, missing targets, scaling, metrics and exports."""

import ctypes
import pickle
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import HEADS, assert_all_close, assert_close, bits, onnx_session, quartic, targets_for
from fusemlp import reference
from fusemlp._train.fitting import evaluation

KINDS = np.array(["cat", 'd"o*/g', "eel"], object)
PAIR = {"kind": fm.Categorical(KINDS), "price": fm.Gaussian()}


def every_kind(dtype="float32", is_scaled=False, hidden=(fm.Dense(9, "tanh"),)):
    """A briefly trained network with every kind of head, and data in which each has gaps."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(53, 4)).astype(np.float32), {}
    for name, head in HEADS.items():
        own = targets_for(head, len(X), rng).astype(float)
        own = rng.dirichlet(np.ones(head.width), len(X)) if name == "soft" else own
        if is_scaled and (head.location_outputs or head.has_log_link):
            own = own * 300 + 500
        own[rng.random(len(X)) < 0.3] = np.nan
        y[name] = own
    net = fm.MLP(4, hidden, HEADS, seed=0, dtype=dtype, standardize="auto" if is_scaled else False)
    net.fit(X, y, epochs=2, batch_size=16)
    return net, X, y


def shop(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 5))
    price = 3e5 + 1e5 * (np.sin(X[:, 3]) + X[:, 4] + 0.2 * rng.normal(size=rows))
    return X, {"kind": KINDS[X[:, :3].argmax(axis=1)], "price": price}


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kind_of_head_matches_the_reference(dtype, is_scaled):
    net, X, y = every_kind(dtype, is_scaled)
    twin, weights = reference.Network(net), np.linspace(0, 2, len(X))
    assert_all_close(net.linear_outputs(X), twin.linear_outputs(X), dtype)
    assert_close(net.predict_proba(X)["classes"], twin.predict_proba(X)["classes"], dtype)
    assert_close(net.loss(X, y, weights), twin.loss(X, y, weights), dtype)
    assert_all_close(
        net.gradients(X, y, weights).parameters, twin.gradients(X, y, weights), dtype, 5
    )
    assert_close(net.input_gradients(X, y), twin.input_gradients(X, y), dtype, 5)


def test_derivatives_match_finite_differences():
    net, X, y = every_kind("float64", is_scaled=True)
    X, twin, step = X.astype(float), reference.Network(net), 1e-6 * np.eye(4)[2]
    slope = (twin.loss(X + step, y) - twin.loss(X - step, y)) / 2e-6
    assert twin.input_gradients(X, y)[:, 2].mean() == pytest.approx(slope, rel=1e-5)
    above, below = (net.predict(x) | net.predict_proba(x) for x in (X + step, X - step))
    for name, found in net.jacobian(X).items():
        wanted = (above[name] - below[name]).reshape(len(X), -1) / 2e-6
        assert_close(found[:, :, 2], wanted, "float32")
    found = net.input_gradients(X, output=("huber", 1))
    assert_close(found, net.jacobian(X)["huber"][:, 1], "float64")


def test_training_matches_the_reference_at_any_thread_count():
    _, X, y = every_kind()
    nets = [fm.MLP(4, [9], HEADS, seed=1, threads=x, standardize=False) for x in (1, 3)]
    twin, settings = (
        reference.Network(nets[0]),
        {"epochs": 2, "batch_size": 20, "optimizer": fm.SGD(0.01)},
    )
    losses = twin.fit(X, y, **settings)
    for net in nets:
        assert_close(net.fit(X, y, **settings).loss, losses, "float32")
    assert_all_close(dict(nets[0].parameters), twin.parameters, "float32")
    assert bits(nets[0]) == bits(nets[1])


def test_a_head_has_the_loss_and_score_of_a_single_output_on_its_own_rows():
    net, X, y = every_kind("float64", is_scaled=True)
    state = net.state_dict()
    for number, head in enumerate(net._model.layout.heads):
        own, prefix = {}, f"scaling.heads.{number}."
        for key, x in state.items():
            if not key.startswith("scaling.heads."):
                own[key] = x[..., head.columns] if key.startswith("output") else x
            elif key.startswith(prefix) and "cost_unit" not in key:
                own[key.replace(prefix, "scaling.")] = x
        single = fm.MLP(4, net.hidden, head.output, dtype="float64")
        single.load_state_dict(own)
        rows = ~np.isnan(y[head.name].reshape(len(X), -1)[:, 0])
        given = X[rows], y[head.name][rows]
        assert net.loss(X, y, head=head.name) == pytest.approx(single.loss(*given))
        assert net.score(X, y)[head.name] == pytest.approx(single.score(*given))


def test_every_spelling_of_a_missing_target_gives_the_same_model():
    X, y = shop(60)
    gap = np.arange(60) % 3 == 0
    kind, price = np.where(gap, None, y["kind"]), np.where(gap[::-1], np.nan, y["price"])
    forms = [
        {"kind": kind, "price": price},
        {"price": [None if x != x else x for x in price], "kind": [x or np.nan for x in kind]},
        {
            "kind": np.ma.array(y["kind"], mask=gap),
            "price": np.ma.array(y["price"], mask=gap[::-1]),
        },
        pd.DataFrame({"price": price, "kind": kind}).convert_dtypes(),
        pd.DataFrame({"kind": pd.Categorical(kind), "price": price}),
    ]
    nets = [fm.MLP(5, [8], PAIR, seed=0) for _ in forms]
    for net, form in zip(nets, forms, strict=True):
        net.fit(X, form, epochs=2)
        assert bits(net) == bits(nets[0])
    shift = nets[0].state_dict()["scaling.heads.1.target_shift"]
    assert shift == pytest.approx(np.nanmean(price), rel=1e-5)


def test_a_default_fit_trains_each_head_as_a_network_of_its_own_would():
    (X, y), (new_X, new_y) = shop(1500), shop(2000, seed=1)
    y["price"][::2] = np.nan
    y["price"][1] = 1e12
    net = fm.MLP(5, [64, 64], PAIR, seed=0)
    with pytest.warns(UserWarning, match=r"leaves out these rows.*\[1\]"):
        assert net.fit(X, y).validation_loss[-1] < 1
    for name, rows in (("kind", slice(None)), ("price", slice(3, None, 2))):
        alone = fm.MLP(5, [64, 64], PAIR[name], seed=0)
        alone.fit(X[rows], y[name][rows])
        assert net.score(new_X, new_y)[name] > alone.score(new_X, new_y[name]) - 0.02
    law = net.predict_distribution(new_X)["price"]
    is_inside = (law.quantile(0.05) < new_y["price"]) & (new_y["price"] < law.quantile(0.95))
    assert 0.8 < is_inside.mean() < 0.97


def test_balancing_helps_an_exact_head_beside_a_noisy_one(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    noisy = (X[:, :3] + rng.gumbel(size=(3000, 3))).argmax(axis=1)
    y = {"kind": KINDS[noisy], "price": 1e5 * (np.sin(2 * X[:, 3]) + X[:, 0] * X[:, 1])}
    balanced, plain = (fm.MLP(4, [64, 64], PAIR, seed=0) for _ in range(2))
    balanced.fit(X, y)
    monkeypatch.setattr(evaluation, "balanced", lambda _, costs, rows: (sum(costs / rows), ()))
    plain.fit(X, y)
    assert balanced.loss(X, y, head="price") < plain.loss(X, y, head="price") / 2


def test_a_head_is_scaled_by_the_first_fit_that_has_its_targets():
    (X, y), net = shop(), fm.MLP(5, [32], PAIR, seed=0)
    net.fit(X, y | {"price": None}, epochs=2)
    assert np.isnan(net.score(X, y | {"price": None})["price"])
    net = pickle.loads(pickle.dumps(net))
    net.fit(X, y, epochs=30, optimizer=fm.Adam(0.01))
    assert net.score(X, y)["price"] > 0.9


@pytest.mark.parametrize("way", ["chunks", "sparse", "bfgs", "soap", "average"])
def test_each_way_to_fit_trains_both_heads(way):
    (X, y), net = shop(), fm.MLP(5, [fm.Dense(16, "tanh")], PAIR, seed=0)
    data = {
        "chunks": [[(X[i::3], {k: x[i::3] for k, x in y.items()}) for i in range(3)]],
        "sparse": (scipy.sparse.csr_array(X), y),
    }.get(way, (X, y))
    optimizer = {"bfgs": fm.BFGS(), "soap": fm.SOAP(0.02)}.get(way, fm.Adam(0.02))
    net.fit(*data, epochs=30, optimizer=optimizer, average=0.9 if way == "average" else None)
    assert min(net.score(X, y).values()) > 0.9


def test_metrics_and_monitors_name_their_heads():
    def worst(y, predictions):
        return abs(y - predictions).max()

    (X, y), held, net = shop(), shop(100, seed=1), fm.MLP(5, [16], PAIR, seed=0)
    history = net.fit(
        X, y, epochs=12, validation=held, metrics={"price": ["loss", worst], "kind": "auc"},
        optimizer=fm.Adam(fm.OnPlateau(0.02, monitor="price.rmse")),
        early_stopping=fm.EarlyStopping("kind.accuracy"),
    )  # fmt: skip
    curves, best = history.validation_metrics, history.best_epoch
    assert set(history.metrics) == {"price.loss", "price.worst", "kind.auc"}
    assert curves["kind.accuracy"][best] == max(curves["kind.accuracy"]) == net.score(*held)["kind"]
    assert curves["price.loss"][best] == pytest.approx(
        curves["price.rmse"][best] ** 2 / 2, rel=1e-4
    )
    assert set(net.fit(X, y, epochs=1, metrics=["error", "r2"]).metrics) == {
        "kind.error",
        "price.r2",
    }


def test_a_step_in_parts_equals_a_fused_one():
    heads = {"action": fm.Bounded(2, weight=3), "value": fm.Gaussian()}
    X = np.random.default_rng(0).normal(size=(20, 3))
    y = {"action": np.tanh(X[:, :2]), "value": X[:, 2]}
    fused, split, other = (fm.MLP(3, [8], heads, seed=0) for _ in range(3))
    fm.Trainer(fused, fm.SGD(0.1)).step(X, y)
    trainer = fm.Trainer([split, other], fm.SGD(0.1))
    z, _ = trainer.forward(X), trainer.forward(-X)
    action = np.tanh(z[0]["action"])
    d_action = 3 * (action - y["action"]) * (1 - action**2) / 20
    trainer.backward(
        {"action": d_action, "value": (z[0]["value"][:, 0] - y["value"]) / 20}, of=z[0]
    )
    trainer.update()
    assert_all_close(dict(split.parameters), dict(fused.parameters), "float32")
    before = other.weights[-1].copy()
    trainer.step(X, [None, y | {"action": None}])
    assert (other.weights[-1] != before).any(axis=0).tolist() == [False, False, True]


def test_quick_steps_equal_checked_ones_and_refuse_the_same():
    heads = {"kind": fm.Categorical(3), "price": fm.Gaussian(), "count": fm.Poisson(2)}
    X, y = shop(40)
    y |= {"kind": X[:, :3].argmax(axis=1), "count": 50 * abs(X[:, :2])}
    nets = [fm.MLP(5, [8], heads, seed=0) for _ in range(2)]
    gaps = y | {"price": np.where(X[:, 0] > 0, np.nan, y["price"])}
    for net, form in zip(nets, (np.asarray, np.ndarray.tolist), strict=True):
        net.fit(X, y, epochs=1)
        trainer = fm.Trainer(net)
        for batch in (y, y, gaps, y | {"kind": np.eye(3)[y["kind"]]}, y, y):
            trainer.step(X, {name: form(x) for name, x in batch.items()})
        for name, wrong in (("kind", y["kind"] + 0.5), ("count", -y["count"])):
            with pytest.raises(ValueError, match=name):
                trainer.step(X, y | {name: form(wrong)})
    assert bits(nets[0]) == bits(nets[1])


def test_files_resume_exactly(tmp_path):
    net, X, y = every_kind(is_scaled=True)
    net.save(tmp_path / "net")
    twins = [fm.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))]
    for model in (net, *twins):
        model.fit(X, y, epochs=1)
        assert model.output == HEADS
        assert bits(model) == bits(net)
    assert "'laplace': Laplace(outputs=2), weight 0.5" in repr(net)
    assert net.with_output(PAIR).predict(X).keys() == PAIR.keys()


def test_each_head_has_its_own_initial_values():
    heads = {"a": fm.Gaussian(2, init="zeros", bias=[1, 2]), "b": fm.Bernoulli(init=0.5)}
    net = fm.MLP(2, [], heads)
    assert net.weights[0].tolist() == [[0, 0, 0.5]] * 2
    assert net.biases[0].tolist() == [1, 2, 0]


@pytest.mark.parametrize("is_quantized", [False, True])
def test_onnx_has_a_result_for_each_head(is_quantized, tmp_path):
    net, X, y = every_kind(is_scaled=True, hidden=[9, fm.BatchNorm()])
    served = net.quantize(X=X, y=y) if is_quantized else net
    assert served.loss(X, y) == pytest.approx(net.loss(X, y), rel=0.01)
    served.to_onnx(path := tmp_path / "net.onnx")
    wanted = served.predict(X) | {"soft.probabilities": served.predict_proba(X)["soft"]}
    found = onnx_session(path).run(list(wanted), {"X": X})
    assert_all_close(dict(zip(wanted, found, strict=True)), wanted, "float32", 5)
    if not is_quantized:
        back = fm.from_onnx(path)
        assert back.output == HEADS
        assert back.loss(X, y) == pytest.approx(net.loss(X, y), rel=1e-5)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("kind", ["every", "text"])
def test_c_gives_the_heads_side_by_side(kind, tmp_path):
    net, X, _ = every_kind(is_scaled=True)
    if kind == "text":  # whose times need doubles
        (X, y), names = shop(), ['*/ "$a\n', "é??/"]
        net = fm.MLP(5, [8], dict(zip(names, PAIR.values(), strict=True)), seed=0)
        net.fit(X, dict(zip(names, (y["kind"], y["price"] + 1e12), strict=True)), epochs=1)
    net.to_c(tmp_path / "m.c", jacobian=True)
    command = "cc -std=c99 -Wall -Werror -shared -fPIC m.c -o m.so -lm"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    library, dtype = ctypes.CDLL(str(tmp_path / "m.so")), float if kind == "text" else np.float32
    wanted, slopes = net.predict(X[:1]) | net.predict_proba(X[:1]), net.jacobian(X[:1])
    ends, row = np.cumsum([x.size for x in wanted.values()]), X[0].astype(dtype)
    result, jacobian = np.zeros(ends[-1], dtype), np.zeros((ends[-1], len(row)), dtype)
    library.model_jacobian(row.ctypes, result.ctypes, jacobian.ctypes)
    for (name, values), end in zip(wanted.items(), ends, strict=True):
        assert_close(result[end - values.size : end], values.ravel(), "float32")
        assert_close(jacobian[end - values.size : end], slopes[name][0], "float32", 5)
    first = next(iter(wanted))
    assert library.model_head_0_classify(row.ctypes) == wanted[first].argmax()
    library.model_copy_head(0, text := ctypes.create_string_buffer(64))
    assert text.value.decode() == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": {"kind": None, "prize": None}}, r"keys \['prize'\]"),
        ({"y": {"kind": None}}, r"lacks the heads \['price'\]"),
        ({"y": np.zeros(3)}, "must be a dict"),
        ({"y": {"kind": [None, "cat", "ant"], "price": None}}, r"y\['kind'\].*'ant' at row 2"),
        ({"y": {"kind": [None, "ant", "cat"], "price": None}}, r"y\['kind'\].*'ant' at row 1"),
        ({"y": {"kind": None, "price": [1, 2]}}, r"3 rows, but y\['price'\]"),
        ({"y": {"kind": None, "price": [1, np.inf, 2]}}, "infinite value at row 1"),
        ({"y": {"kind": [[1, np.nan, 0]] * 3, "price": None}}, "only some of its columns"),
        ({"y": {"kind": None, "price": [None] * 3}}, "no target for any head"),
        ({"freeze": "output.kind"}, "cannot name one head"),
        ({"metrics": "prize.r2"}, "names the head 'prize'"),
        ({"metrics": "kind.r2"}, "not one for a Categorical"),
        ({"optimizer": fm.Adam(fm.OnPlateau(0.1, monitor="r2"))}, "name a head"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(change, message):
    (X, y), net = shop(3), fm.MLP(5, [4], PAIR, seed=0)
    before = bits(net)
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(**{"X": X, "y": y, "epochs": 1} | change)
    assert bits(net) == before


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ({}, "empty"),
        ({1: fm.Gaussian()}, "must be text"),
        ({"a": PAIR}, "must be an output"),
        ({"a": fm.CustomCost(quartic)}, "'a' is a CustomCost"),
        ({"a": fm.Gaussian(), "b": fm.Gaussian(bias=False)}, "all of them or none"),
    ],
)
def test_bad_heads_are_refused(heads, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fm.MLP(3, [], heads)


def test_a_structured_array_gives_targets_by_its_fields():
    X = np.sin(np.arange(40.0)).reshape(20, 2)
    y = np.zeros(20, [("b", float, 2), ("a", float)])
    y["a"], y["b"] = X[:, 0], -X
    net = fm.MLP(2, [3], {"a": fm.Gaussian(), "b": fm.Laplace(2)}, seed=0)
    assert net.loss(X, y) == net.loss(X, {"a": X[:, 0], "b": -X})
