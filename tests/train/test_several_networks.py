"""One Trainer for several networks, several forward passes, and rates for layers."""

import copy

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_all_close, assert_close, bits, problem


def two_networks():
    first, X, y = problem([9, fm.Dropout(0.0)], dtype="float64")
    second, _, values = problem([fm.Dense(7, "tanh")], fm.Gaussian(2), seed=1, dtype="float64")
    return [first, second], X, [y, values]


def after_clipped_step(nets, X, targets, rates, limit):
    gradients = [net.gradients(X, y).parameters for net, y in zip(nets, targets, strict=True)]
    norm = np.sqrt(sum((x**2).sum() for own in gradients for x in own.values()))
    assert norm > limit
    return [
        {name: x - rate * limit / norm * own[name] for name, x in net.parameters.items()}
        for net, own, rate in zip(nets, gradients, rates, strict=True)
    ]


@pytest.mark.parametrize("way", ["step", "lists", "net", "of"])
def test_one_clip_norm_bounds_all_the_gradients_together(way):
    nets, X, targets = two_networks()
    wanted = after_clipped_step(nets, X, targets, [0.1, 0.3], 0.05)
    trainer = fm.Trainer(nets, [fm.SGD(0.1), fm.SGD(0.3)], clip_norm=0.05)
    slopes = [
        (nets[0].predict_proba(X) - np.eye(5)[targets[0]]) / len(X),
        (nets[1].predict(X) - targets[1]) / len(X),
    ]
    if way == "step":
        losses = [net.loss(X, y) for net, y in zip(nets, targets, strict=True)]
        assert trainer.step(X, targets) == pytest.approx(losses)
    elif way == "lists":
        assert [z.shape for z in trainer.forward([X, X.tolist()])] == [(37, 5), (37, 2)]
        by_inputs = trainer.backward(slopes)
        assert_close(by_inputs[1] * len(X), nets[1].input_gradients(X, targets[1]), "float64")
    else:
        outputs = [trainer.forward(X, net) for net in nets]
        for net, z, slope in zip(nets, outputs, slopes, strict=True):
            trainer.backward(slope, **{way: net if way == "net" else z})
    trainer.update()
    for net, own in zip(nets, wanted, strict=True):
        assert_all_close(dict(net.parameters), own, "float64")
        assert net.steps_trained == 1


@pytest.mark.parametrize("optimizer", [fm.Adam(fm.Cosine(0.01, 0.2, steps=5)), fm.SOAP()])
def test_without_clipping_each_network_trains_as_it_would_alone(optimizer):
    nets, X, targets = two_networks()
    nets[0] = problem([9, fm.BatchNorm(), fm.Dropout(0.3)], dtype="float64")[0]
    twins = [copy.copy(net) for net in nets]
    together, alone = fm.Trainer(nets, optimizer), [fm.Trainer(x, optimizer) for x in twins]
    for _ in range(4):
        together.step(X, targets)
        for trainer, y in zip(alone, targets, strict=True):
            trainer.step(X, y)
    for net, twin in zip(nets, twins, strict=True):
        assert_all_close(dict(net.parameters), dict(twin.parameters), "float64")


@pytest.mark.parametrize("size", [1e30, 1e200])
def test_a_failure_of_one_network_changes_none(size):
    nets, X, _ = two_networks()
    trainer, before = fm.Trainer(nets, [fm.SGD(0.1), fm.SGD(1e300)]), [*map(bits, nets)]
    first, second = trainer.forward(X)
    trainer.backward([first, second * size])
    with pytest.raises(fm.DivergenceError, match="this update changed nothing"):
        trainer.update()
    assert [*map(bits, nets)] == before
    assert [net.steps_trained for net in nets] == [0, 0]


def test_a_name_may_be_for_one_network():
    nets, X, targets = two_networks()
    before = [*map(bits, nets)]
    trainer = fm.Trainer(nets, freeze=["output.bias", "1.hidden"], rate_factors={"0": 0})
    trainer.step(X, targets)
    changed = [
        {x for x in old if bits(net)[x] != old[x]} for net, old in zip(nets, before, strict=True)
    ]
    assert changed == [set(), {"output.weight"}]
    with pytest.raises(ValueError, match="names network 2"):
        fm.Trainer(nets, freeze=["2"])
    with pytest.raises(ValueError, match="same network twice"):
        fm.Trainer([nets[0], nets[0]])
    with pytest.raises(ValueError, match="d_outputs must be a list with an item for each"):
        trainer.backward(trainer.forward(X)[0])


@pytest.mark.parametrize("keeps_first", [False, True])
def test_a_gradient_that_could_be_for_either_of_two_passes_is_refused(keeps_first):
    net, X, _ = problem()
    trainer = fm.Trainer(net)
    outputs = [trainer.forward(X)][: int(keeps_first)]
    outputs.append(trainer.forward(-X))
    with pytest.raises(RuntimeError, match="of=outputs"):
        trainer.backward(outputs[0])
    with pytest.raises(ValueError, match="not a copy"):
        trainer.backward(outputs[0], of=outputs[0].copy())


@pytest.mark.parametrize("end", ["update", "clear"])
def test_a_pass_that_an_earlier_step_left_unused_is_not_in_the_way(end):
    nets, X, _ = two_networks()
    trainer = fm.Trainer(nets)
    first, unused = trainer.forward(X)
    trainer.backward([first, None])
    getattr(trainer, end)()
    assert [x.shape for x in trainer.backward(trainer.forward(X))] == [X.shape] * 2
    with pytest.raises(RuntimeError, match="needs a forward first"):
        trainer.backward(unused, nets[1], of=unused)


def test_several_passes_may_wait_for_their_gradients():
    net, X, _ = problem([9, fm.BatchNorm(), fm.Dropout(0.3)])
    twin, batches = copy.copy(net), [X, -X, X[:5]]
    trainer, in_turn = fm.Trainer(net), fm.Trainer(twin)
    outputs = [trainer.forward(x) for x in batches]
    found = [trainer.backward(outputs[0], of=outputs[0]), *map(trainer.backward, outputs[1:])]
    for x, by_input in zip(batches, found, strict=True):
        assert_close(by_input, in_turn.backward(in_turn.forward(x)), "float32")
    trainer.update()
    in_turn.update()
    assert_close(net.linear_outputs(X), twin.linear_outputs(X), "float32", 10)


def test_passes_of_another_size_do_not_get_in_the_way():
    net, X, _ = problem()
    trainer = fm.Trainer(net)
    kept = [trainer.forward(X[[row]]) for row in range(20)]
    assert trainer.backward(trainer.forward(X)).shape == X.shape
    with pytest.raises(ValueError, match="one of the last 8 calls"):
        trainer.backward(kept[0], of=kept[0])


@pytest.mark.parametrize("optimizer", [fm.SGD, fm.Adam, fm.SOAP])
@pytest.mark.parametrize("way", ["fit", "step"])
def test_a_rate_factor_gives_a_layer_the_step_and_the_decay_of_another_rate(optimizer, way):
    def stepped(rate, **settings):
        net, X, y = problem([9, 8], dtype="float64")
        settings |= {"optimizer": optimizer(rate), "weight_decay": 0.5}
        net.fit(X, y, epochs=1, **settings) if way == "fit" else fm.Trainer(net, **settings).step(
            X, y
        )
        return net.parameters

    found = stepped(0.01, rate_factors={"hidden.1": 3, "hidden": 0.1})
    for layer, rate in {"hidden.0": 0.001, "hidden.1": 0.03, "output": 0.01}.items():
        for name in (f"{layer}.weight", f"{layer}.bias"):
            assert_close(found[name], stepped(rate)[name], "float64", 1000)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"hidden.7": 2}, "names 'hidden.7'"),
        ({"hidden": -1}, "at least 0"),
        ([1], "must be a dict"),
    ],
)
def test_bad_rate_factors_are_refused(factors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fm.Trainer(problem()[0], rate_factors=factors)


def test_a_cosine_with_steps_spans_calls_and_then_stays_at_its_end():
    net, X, y = problem(rows=40)
    twin = copy.copy(net)
    whole = net.fit(X, y, epochs=4, batch_size=10, optimizer=fm.SGD(fm.Cosine(0.1, 0.25, 0.01)))
    optimizer = fm.SGD(fm.Cosine(0.1, 0.25, 0.01, steps=16))
    rates = [
        twin.fit(X, y, epochs=2, batch_size=10, optimizer=optimizer).learning_rate for _ in "ab"
    ]
    assert np.ravel(rates) == pytest.approx(whole.learning_rate)
    assert twin.fit(X, y, epochs=2, optimizer=optimizer).learning_rate == pytest.approx([0.01] * 2)


@pytest.mark.parametrize("units", [3, 11, 40])
def test_orthogonal_weights_have_equal_singular_values(units):
    net = fm.MLP(11, [fm.Dense(units, init=fm.Orthogonal(2))], fm.Gaussian(), seed=0)
    np.testing.assert_allclose(np.linalg.svd(net.weights[0], compute_uv=False), 2, rtol=1e-5)
