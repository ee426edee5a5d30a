"""Prediction: in blocks, from many threads, and in constant memory."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cases import OUTPUTS, bits, problem
from isolation import run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_prediction_does_not_depend_on_its_batch_or_its_block(name):
    net, X, _ = problem(output=OUTPUTS[name], rows=200)
    together = net.predict(X)
    alone = np.concatenate([net.predict(row[None]) for row in X])
    net._model.runtime.call_rows = 64
    np.testing.assert_array_equal(alone, together, strict=True)
    np.testing.assert_array_equal(net.predict(X.tolist()), together, strict=True)


def test_a_result_is_not_overwritten_by_the_next():
    net, X, _ = problem()
    first = net.predict_proba(X[:1])
    wanted = first.copy()
    net.predict_proba(X[1:2])
    np.testing.assert_array_equal(first, wanted)


def test_many_threads_may_use_one_model_at_once():
    net, X, y = problem([300, 300], rows=120)

    def answers(rows):
        part = X[:rows], y[:rows]
        arrays = net.predict_proba(part[0]), net.gradients(*part).weights[0]
        return [array.tobytes() for array in arrays], net.loss(*part)

    sizes = [1, 7, 120, 50] * 20
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answers, sizes)) == list(map(answers, sizes))


def test_a_second_fit_at_once_is_refused_and_the_first_goes_on():
    (net, X, y), (twin, _, _) = problem(), problem()

    def meddle(net, history):
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="already being"):
            pool.submit(net.fit, X, y).result()

    net.fit(X, y, epochs=2, callbacks=[meddle])
    twin.fit(X, y, epochs=2)
    assert bits(net) == bits(twin)


def test_separate_models_may_train_at_once():
    barrier = threading.Barrier(3, timeout=60)

    def train(wait):
        net, X, y = problem([200, 200], rows=500)
        wait()
        net.fit(X, y, epochs=3)
        return bits(net)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, [barrier.wait] * 3)) == [train(lambda: None)] * 3


def test_predicting_during_a_fit_disturbs_nothing():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        (net, X, y), (twin, _, _) = (problem([200, 200], rows=500, threads=2) for _ in range(2))
        with ThreadPoolExecutor(1) as pool:
            fitting = pool.submit(net.fit, X, y, epochs=20, average=0.9)
            while not fitting.done():
                assert np.allclose(net.predict_proba(X).sum(axis=1), 1)
                net.gradients(X, y)
            fitting.result()
        twin.fit(X, y, epochs=20, average=0.9)
        assert bits(net) == bits(twin)
    """)


@linux_only
def test_memory_is_flat_over_a_million_calls():
    run("""
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        net, X, _ = problem(rows=1)
        net.predict_proba(X)
        before = resident()
        for _ in range(10**6):
            net.predict_proba(X)
        assert resident() - before < 2**20
    """)


@linux_only
def test_importing_loading_and_predicting_a_row_start_no_threads_and_import_little(tmp_path):
    problem()[0].save(tmp_path / "net")
    script = f"""
        import numpy as np
        before = len(os.listdir("/proc/self/task"))
        import fusemlp as fm
        fm.load({str(tmp_path / "net")!r}).predict_proba(np.ones((1, 11)))
        assert len(os.listdir("/proc/self/task")) == before
        heavy = {{"scipy", "sklearn", "pandas", "matplotlib", "onnx", "tqdm", "numpy.random"}}
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    """
    run(script, bare=True)
