"""Every way to divide a step among threads gives the bits of one thread."""

import numpy as np
import pytest
import scipy.sparse

import fusemlp as fm
from cases import bits, problem
from fusemlp._engine.specs import DotPolicy, ThreadPolicy

DEEP = [70, fm.Dense(90, "tanh"), 80, fm.Dense(300, "gelu"), 60]
MIXED = [
    fm.Scale(),
    fm.Dropout(0.1),
    50,
    fm.Residual([fm.Dense(40, "silu"), fm.Dropout(0.2), 50]),
    fm.LayerNorm(),
    fm.Maxout(30, 2),
    fm.Residual([fm.Dense(30, "prelu")]),
    40,
]


@pytest.fixture
def each_strategy(engine):
    """Returns a function that forces and yields each strategy of a fitted network."""

    def forced(net):
        (trainer,) = net._model.runtime._trainers.values()
        for number, strategy in enumerate(trainer.tuning()[0]):
            engine.force_strategy(number)
            yield strategy

    engine.set_thread_policy(ThreadPolicy.ROTATING)
    yield forced
    engine.force_strategy(-1)
    engine.set_integer_policy(DotPolicy.FASTEST, False)


def owners_of(strategy):
    return {owner for _, owner in strategy[4]}


@pytest.mark.parametrize(
    ("hidden", "settings"),
    [
        (DEEP, {}),
        (MIXED, {}),
        (DEEP, {"precision": "int16", "freeze": ["hidden.0"]}),
        (DEEP, {"optimizer": fm.SOAP(1e-3)}),
        (MIXED, {"clip_norm": 0.1, "average": 0.9, "max_norm": 1.0}),
        (DEEP, {"bounds": {"hidden": (-0.1, 0.1)}}),
        (MIXED, {"optimizer": fm.Adam(lazy=True)}),
        (MIXED, {"optimizer": fm.Adam(lazy=True), "clip_norm": 0.1}),
    ],
)
@pytest.mark.parametrize("threads", [2, 6])
def test_each_strategy_gives_the_same_bits(engine, each_strategy, hidden, settings, threads):
    engine.set_integer_policy(DotPolicy.FASTEST, True)

    def trained(count):
        net, X, y = problem(hidden, None, 3 * 29 + 2, 40, 0.5, threads=count)
        X = scipy.sparse.csr_array(X) if hidden is MIXED and "optimizer" in settings else X
        return net, (net.fit(X, y, epochs=2, batch_size=29, **settings).loss, bits(net))

    wanted, strategies = trained(1)[1], []
    for strategy in each_strategy(
        trained(threads)[0] if "average" not in settings else plain(hidden, threads)
    ):
        assert trained(threads)[1] == wanted, strategy
        strategies.append(strategy)
    assert {0, 1} in map(owners_of, strategies)
    assert any(follows_speeds for *_, follows_speeds, _ in strategies)


@pytest.mark.parametrize(
    "hidden", [[150, 150], [150, fm.Dense(131, "tanh"), 140, 150], [290, fm.Dense(270, "gelu")]]
)
@pytest.mark.parametrize("settings", [{}, {"clip_norm": 0.1}, {"optimizer": fm.SGD(0.01)}])
def test_a_layer_that_is_split_between_two_threads_keeps_its_bits(
    each_strategy, hidden, settings, dtype
):
    def trained(threads):
        net, X, y = problem(hidden, None, 3 * 45 + 1, 20, dtype=dtype, threads=threads)
        return net, (net.fit(X, y, epochs=2, batch_size=45, **settings).loss, bits(net))

    wanted, splits = trained(1)[1], 0
    for *_, parts in each_strategy(trained(2)[0]):
        splits += len(parts) - len({stage for stage, _ in parts})
        assert trained(2)[1] == wanted, parts
    assert splits > 0


@pytest.mark.parametrize("hidden", [DEEP, MIXED])
@pytest.mark.usefixtures("each_strategy")
def test_steps_in_parts_change_strategy_and_keep_their_bits(hidden):
    def trained(threads):
        net, X, _ = problem(hidden, None, 200, 40, threads=threads)
        trainer = fm.Trainer(net, clip_norm=0.1)
        for _ in range(12):
            by_input = trainer.backward(trainer.forward(X))
            native = trainer._only.pending.stepper.native_trainer
            trainer.update()
        return (bits(net), by_input.tobytes()), native.tuning()[1]

    found, changes = trained(3)
    assert found == trained(1)[0]
    assert changes > 3


def plain(hidden, threads):
    """Returns a fitted network that has kept its trainer."""
    net, X, y = problem(hidden, None, 29, 40, threads=threads)
    net.fit(X, y, epochs=1)
    return net


@pytest.mark.parametrize("row", [0, 28])
def test_a_failure_in_either_slice_of_a_step_changes_nothing(each_strategy, row):
    for _ in each_strategy(plain(DEEP, 2)):
        net, X, y = problem(DEEP, fm.Gaussian(), 29, 40, threads=2, standardize=False)
        trainer, before = fm.Trainer(net, fm.SGD(0.01)), bits(net)
        bad, far = X.copy(), y.copy()
        bad[row, 3], far[row] = np.nan, 1e18
        with pytest.raises(ValueError, match=f"row {row}, column 3"):
            trainer.step(bad, y)
        with pytest.raises(fm.DivergenceError):
            trainer.step(X, far)
        with pytest.raises(ValueError, match=f"row {row}, column 3"):
            net.fit(bad, y, epochs=2, shuffle=False)
        assert bits(net) == before


def test_a_simulated_team_trains_as_a_real_one_and_counts_its_waits(engine, each_strategy):
    wanted = bits(plain(DEEP, 1))
    for team, *_ in each_strategy(plain(DEEP, 4)):
        engine.set_thread_policy(ThreadPolicy.SIMULATED)
        engine.take_simulated_time()
        assert bits(plain(DEEP, 4)) == wanted
        seconds, waits = engine.take_simulated_time()
        assert seconds > 0
        assert (waits > 0) == (team > 1)
