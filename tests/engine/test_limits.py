"""Large sizes, under a cap on memory."""

import sys

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from isolation import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CAP = """
    import resource

    def cap(megabytes):
        # Lets the process map this much more than it has now.
        with open("/proc/self/statm") as file:
            mapped = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + megabytes * 2**20, resource.RLIM_INFINITY))
"""


def run_capped(script):
    # Otherwise glibc reserves 64 MB of addresses for each thread, and keeps large freed blocks.
    run(CAP, script, MALLOC_ARENA_MAX="1", MALLOC_MMAP_THRESHOLD_="131072")


def test_a_memory_map_may_have_more_than_two_billion_elements(tmp_path):
    run_capped(f"""
        rows, columns = 2**19 + 64, 2**12
        X = np.memmap({str(tmp_path / "X")!r}, np.uint8, "w+", shape=(rows, columns))
        os.unlink(X.filename)
        X[-1, -1] = 3
        y = np.zeros(rows)
        y[-1] = 1
        net = fm.MLP(columns, [], fm.Gaussian(init="zeros"), seed=0, threads=2)
        cap(100)
        net.fit(X, y, epochs=1, batch_size=64, shuffle=False, optimizer=fm.SGD(64))
        assert np.flatnonzero(net.weights[0]).tolist() == [columns - 1]
        predictions = net.predict(X)
        assert predictions[-1] == 10 and (predictions[:-1] == 1).all()
    """)


@pytest.mark.parametrize(
    ("rows", "inputs", "hidden", "megabytes"),
    [(600_000, 50, "[100]", 64), (300, 784, "[5000]", 200), (2000, 50, "[128] * 40", 80)],
    ids=["rows", "width", "depth"],
)
def test_ten_times_the_usual_size_trains_in_little_memory(rows, inputs, hidden, megabytes):
    run_capped(f"""
        X = np.random.default_rng(0).integers(2, size=({rows}, {inputs}), dtype=np.int8)
        cap({megabytes})
        net = fm.MLP({inputs}, {hidden}, fm.Categorical(2), seed=0, threads=2)
        before = net.loss(X, X[:, 0])
        net.fit(X, X[:, 0], epochs=2, optimizer=fm.Adam(1e-4))
        assert net.loss(X, X[:, 0]) < before
    """)


def test_prediction_needs_constant_memory_beyond_its_result():
    run_capped("""
        net = fm.MLP(4, [200], fm.Categorical(40), seed=0, threads=2)
        X = np.broadcast_to(np.ones(4, np.int64), (10**6, 4))
        cap(8 + 32)
        assert len(net.predict(X)) == len(X)
    """)


def test_a_batch_that_goes_through_in_pieces_gives_the_dense_result():
    rng = np.random.default_rng(0)
    X, y = sparse.random_array((21, 300_000), density=1e-4, random_state=rng), rng.normal(size=21)
    found = []
    for form, threads in ((X, 1), (X, 3), (X.toarray(), 1)):
        hidden = [fm.LayerNorm(), fm.Dropout(0.1)]
        net = fm.MLP(300_000, hidden, fm.Gaussian(), seed=0, dtype="float64", threads=threads)
        loss = net.fit(form, y, epochs=2, optimizer=fm.SGD(1e-6), sample_weight=y**2).loss
        found.append(np.append(net.weights[0], loss))
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_allclose(found[0], found[2], rtol=1e-9, atol=1e-15)


def test_sparse_input_is_never_made_dense():
    run_capped("""
        from scipy import sparse
        rng = np.random.default_rng(0)
        X = sparse.random_array((20_000, 200_000), density=2e-5, random_state=rng, format="csr")
        y = np.arange(20_000) % 2
        cap(200)
        net = fm.MLP(200_000, [8], fm.Categorical(2), seed=0, threads=2)
        net.fit(X, y, epochs=3, batch_size=1000, optimizer=fm.Adam(0.05), validation=0.1)
        assert net.score(X, y) > 0.8
    """)


def test_running_out_of_memory_raises_and_leaves_the_model_as_it_was():
    run_capped("""
        import pytest
        from isolation import memory_of
        net, X, y = problem([5000], rows=100_000, threads=2)
        net.fit(X[:500], y[:500], epochs=1)
        before = memory_of(net)
        cap(100)
        with pytest.raises(MemoryError):
            net.fit(X, y, batch_size=len(X), optimizer=fm.SGD(0.1))
        with pytest.raises(MemoryError):
            net.activations(X)
        with pytest.raises(MemoryError):
            fm.MLP(30_000, [30_000], fm.Gaussian())
        assert memory_of(net) == before
        net.fit(X[:500], y[:500], epochs=1)
    """)


def test_activations_take_one_pass():
    run_capped("""
        net, X = fm.MLP(64, [256] * 50, fm.Categorical(3), threads=1), np.ones((200, 64))
        cap(40)
        assert sum(values.nbytes for values in net.activations(X)) == 50 * 200 * 256 * 4
    """)


@pytest.mark.parametrize(
    ("output", "y", "metrics"),
    [
        ("Categorical(20_000)", "np.arange(2000)", ["accuracy", "log_loss"]),
        (
            "Gaussian(20_000)",
            "np.broadcast_to(np.float32(1), (2000, 20_000))",
            ["r2", "mae", "log_loss"],
        ),
    ],
)
def test_metrics_go_in_blocks(output, y, metrics):
    run_capped(f"""
        net = fm.MLP(4, [], fm.{output}, threads=1)
        cap(100)
        net.fit(np.ones((2000, 4)), {y}, epochs=1, metrics={metrics})
    """)


@pytest.mark.parametrize(
    "layer",
    [
        "Scale()",
        "CategoryEmbedding([3])",
        "PeriodicEmbedding(2)",
        "LayerNorm()",
        "Activation('tanh')",
        "Residual([fm.Scale()])",
    ],
)
def test_wide_sparse_input_takes_little_memory_behind_any_first_layer(layer):
    """A dense batch would take 128 MB for each of its buffers."""
    run_capped(f"""
        from scipy import sparse
        X, y = sparse.eye_array(128, 250_000, format="csr"), np.arange(128) % 2
        net = fm.MLP(250_000, [fm.{layer}], fm.Bernoulli(), seed=0, threads=2)
        cap(120)
        before = net.loss(X, y)
        net.fit(X, y, epochs=2, optimizer=fm.SGD(1e-6 if "Norm" in {layer!r} else 1.0))
        assert net.loss(X, y) < before
        net.predict(X), net.gradients(X, y)
    """)


def test_saving_adds_little_more_than_the_file_and_says_when_memory_is_short(tmp_path):
    run_capped(f"""
        import pytest
        path = {str(tmp_path / "net")!r}
        net, X, y = problem([1500, 1500], threads=1)
        net.fit(X, y, epochs=1, average=0.9)
        net.save(path)
        megabytes = os.path.getsize(path) // 2**20
        cap(megabytes * 5 // 4)
        net.save(path)
        cap(megabytes // 2)
        for call in (net.save, fm.load):
            with pytest.raises(MemoryError):
                call(path)
        cap(3 * megabytes)
        assert bits(fm.load(path)) == bits(net)
    """)


def test_a_tabular_classifier_with_thousands_of_classes_takes_little_memory():
    """One float64 table of all rows by all classes would take 380 MB."""
    run_capped("""
        from fusemlp.sklearn import TabularClassifier
        X, y = np.arange(16_000.0)[:, None], np.arange(16_000) % 3000
        TabularClassifier(2, epochs=1, n_jobs=1).fit(X[:50], y[:50] % 2)
        cap(150)
        assert len(TabularClassifier(2, epochs=1, n_jobs=1).fit(X, y).predict(X)) == len(y)
    """)
