"""Data in any ordinary form gives the result of the clean form."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import assert_all_close, bits, problem
from fusemlp._data import matrix as _matrix

ROWS, COLUMNS = 60, 6


def pixels():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (ROWS, COLUMNS)) * (rng.random((ROWS, COLUMNS)) < 0.6)
    X[7] = 0
    return X.astype(np.float32), rng.integers(0, 3, ROWS)


def results(X, y, output=None, dtype="float32", **settings):
    """All that the public methods give, as bytes."""
    net = fm.MLP(COLUMNS, [9, fm.Dropout(0.2)], output or fm.Categorical(3), seed=0, dtype=dtype)
    history = net.fit(X, y, epochs=2, batch_size=7, validation=0.2, **settings)
    arrays = [
        net.predict(X),
        net.linear_outputs(X),
        *net.activations(X),
        net.input_gradients(X, y),
        *net.gradients(X, y).weights,
    ]
    numbers = [*history.loss, *history.validation_loss, net.loss(X, y), net.score(X, y)]
    return bits(net), [array.tobytes() for array in arrays], np.round(numbers, 9).tolist()


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def unaligned(X):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", X.dtype)])
    records["value"] = X
    return records["value"]


def frame(library, X):
    return pytest.importorskip(library).DataFrame({f"x{i}": x for i, x in enumerate(X.T)})


FORMS = {
    **{
        name: lambda X, name=name: X.astype(name)
        for name in ("f2", "f8", "longdouble", ">f4", "u1", "i1", "u2", "i4", "i8", "u8", "O")
    },
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read_only": read_only,
    "unaligned": unaligned,
    "unmasked": np.ma.masked_invalid,
    "lists": np.ndarray.tolist,
    "list_of_rows": list,
    "pandas": lambda X: frame("pandas", X),
    "pandas_mixed": lambda X: frame("pandas", X).astype({"x0": "Int64", "x1": "Float32"}),
    "polars": lambda X: frame("polars", X),
    **{
        f"{name}_{kind}": getattr(sparse, f"{name}_{kind}")
        for name in ("csr", "csc", "coo", "bsr", "lil", "dok", "dia")
        for kind in ("array", "matrix")
    },
    "csr_integers": lambda X: sparse.csr_array(X.astype(np.int16)),
}


@pytest.fixture(params=["whole", "in_blocks"])
def either_size(request, monkeypatch):
    """Small blocks send a small input down the path of a large one."""
    if request.param == "in_blocks":
        monkeypatch.setattr(_matrix, "BLOCK_BYTES", 400)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("name", FORMS)
def test_the_form_of_the_inputs_changes_nothing(name, dtype):
    X, y = pixels()
    assert results(FORMS[name](X), y, dtype=dtype) == results(X, y, dtype=dtype)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("name", ["f8", "i8", "fortran", "unaligned", "lists", "pandas"])
def test_the_form_of_targets_changes_nothing(name, shuffle):
    X, _ = pixels()
    settings = {"output": fm.Gaussian(COLUMNS), "shuffle": shuffle, "sample_weight": X[:, 0]}
    wanted = results(X, X, **settings)
    assert results(X, FORMS[name](X), **settings) == wanted
    assert results(sparse.csr_array(X), FORMS[name](X), **settings) == wanted


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y.astype(np.uint8),
        lambda y: y.astype(np.float32),
        lambda y: y[:, None],
        lambda y: y.tolist(),
        lambda y: pytest.importorskip("pandas").Series(y, np.arange(ROWS)[::-1], "category"),
    ],
)
def test_the_form_of_labels_changes_nothing(form):
    X, y = pixels()
    assert results(X, form(y)) == results(X, y)


def test_booleans_count_as_zero_and_one():
    X, y = pixels()
    wanted = results((X > 0) * 1.0, (y > 0) * 1.0, fm.Bernoulli())
    assert results(X > 0, y > 0, fm.Bernoulli()) == wanted


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("stored", ["float32", "int16"])
def test_memory_maps_give_the_result_of_arrays(stored, tmp_path):
    X, y = pixels()
    np.save(tmp_path / "X.npy", X.astype(stored))
    np.save(tmp_path / "y.npy", y)
    mapped = [np.load(tmp_path / name, mmap_mode="r") for name in ("X.npy", "y.npy")]
    assert results(*mapped) == results(X, y)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
def test_unsorted_and_repeated_sparse_indices_are_summed_and_left_as_given(kind):
    X, y = pixels()
    clean = kind(X)
    spans = [np.arange(*clean.indptr[i : i + 2]) for i in range(len(clean.indptr) - 1)]
    entries = np.concatenate([np.concatenate([span[::-1], span]) for span in spans])
    messy = kind((clean.data[entries] / 2, clean.indices[entries], clean.indptr * 2), X.shape)
    assert results(messy, y) == results(X, y)
    np.testing.assert_array_equal(messy.indices, clean.indices[entries])


def test_a_sparse_matrix_may_hold_nothing():
    X, y = pixels()
    assert results(sparse.csr_array(X.shape), y) == results(0 * X, y)


def test_the_callers_arrays_are_never_written():
    net, X, _ = problem(output=fm.Categorical(2, 0.1, [1, 3]))
    y, weights = np.tile([0.3, 0.7002], (len(X), 1)), np.arange(len(X), dtype=float)
    net.fit(read_only(X), read_only(y), sample_weight=read_only(weights), metrics=["accuracy"])


def test_one_hot_targets_train_as_labels_do():
    (net, X, y), (twin, _, _) = problem(), problem()
    net.fit(X, y, optimizer=fm.SGD(0.1))
    twin.fit(X, np.eye(5, dtype=bool)[y], optimizer=fm.SGD(0.1))
    assert_all_close(dict(twin.parameters), dict(net.parameters), "float32")
    assert net.score(X, np.eye(5)[y]) == net.score(X, y)


@pytest.mark.parametrize("stored", ["float32", "float64", "uint8", "int16"])
@pytest.mark.parametrize("order", "CF")
def test_a_large_input_is_never_copied_whole(stored, order):
    X, y = np.ones((40_000, 256), stored, order), np.zeros(40_000, np.uint8)
    net = fm.MLP(256, [], fm.Categorical(2), seed=0)
    tracemalloc.start()
    net.fit(X, y, epochs=1, validation=0.1)
    net.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size * 4 / 3


def test_chunks_train_as_the_whole_does():
    (net, X, y), (listed, _, _), (called, _, _) = problem(), problem(), problem()
    settings = {"epochs": 3, "batch_size": 8, "shuffle": False}
    settings["optimizer"] = fm.Adam(fm.Cosine(0.01, 0.2))
    chunks = [
        (X[:16], y[:16]),
        (X[:0], y[:0]),
        (sparse.csr_array(X[:0]), []),
        (sparse.csr_array(X[16:24]), y[16:24], np.ones(8)),
        (X[24:].tolist(), y[24:]),
    ]
    wanted = net.fit(X, y, **settings).loss
    assert listed.fit(chunks, **settings).loss == pytest.approx(wanted)
    called.fit(lambda: iter(chunks), **settings)
    assert bits(listed) == bits(called) == bits(net)


def test_a_generator_of_chunks_serves_for_one_epoch():
    net, X, y = problem()
    net.fit(((X, y) for _ in range(3)), epochs=1, validation=(X, y))
    assert (net.epochs_trained, net.steps_trained) == (1, 3)
