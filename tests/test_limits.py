"""Large sizes, under a cap on memory."""

import sys

import pytest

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
    # Otherwise glibc reserves 64 MB of addresses for each thread.
    run(CAP, script, MALLOC_ARENA_MAX="1")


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


def test_sparse_input_is_never_made_dense():
    run_capped("""
        from scipy import sparse
        X = sparse.random_array((20_000, 200_000), density=2e-5, rng=0, format="csr")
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
