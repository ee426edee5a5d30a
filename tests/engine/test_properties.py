"""Drawn architectures, shapes and array layouts, against the reference."""

import copy

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse

import fusemlp as fm
from cases import OUTPUTS, assert_all_close, assert_close, bits, problem
from fusemlp import reference
from fusemlp._engine.loader import native as engine
from fusemlp._engine.specs import ThreadPolicy

quick = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
widths = st.integers(1, 70)
activations = st.sampled_from(fm.activations.NAMES)
LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda X: X.astype(np.float64),
    lambda X: X.astype(">f4"),
    lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    lambda X: X[::-1].copy()[::-1],
    sparse.csr_array,
    sparse.csc_matrix,
]


@st.composite
def stacks(draw, width, depth=2):
    layers = []
    for kind in draw(st.lists(st.sampled_from("ddmonr" if depth else "ddmon"), max_size=3)):
        if kind == "d":
            layers.append(fm.Dense(width := draw(widths), draw(activations)))
        elif kind == "m":
            layers.append(fm.Maxout(width := draw(widths), draw(st.integers(1, 4))))
        elif kind == "o":
            layers.append(fm.Dropout(draw(st.sampled_from([0, 0.3])), draw(st.booleans())))
        elif kind == "n":
            layers.append(fm.LayerNorm(0.1))
        else:
            inner = draw(stacks(width, depth - 1))
            layers.append(fm.Residual([*inner, fm.Dense(width, "tanh")]))
    return layers


@st.composite
def problems(draw, dtype):
    inputs = draw(widths)
    return problem(
        draw(stacks(inputs)),
        OUTPUTS[draw(st.sampled_from(list(OUTPUTS)))],
        rows=draw(st.integers(1, 110)),
        inputs=inputs,
        density=draw(st.sampled_from([1, 0.2])),
        seed=draw(st.integers(0, 99)),
        dtype=dtype,
        threads=1,
    )


optimizers = st.sampled_from([fm.SGD(0.01), fm.SGD(0.01, 0.5, True), fm.Adam(epsilon=1e-3)])


@quick
@given(problems("float64"), st.sampled_from(LAYOUTS), st.integers(8, 120), optimizers)
def test_any_network_matches_the_reference(case, layout, batch_size, optimizer):
    net, X, y = case
    model, given = reference.Network(net), layout(X)
    assert_close(net.linear_outputs(given), model.linear_outputs(X), net.dtype)
    assert_close(net.input_gradients(given, y), model.input_gradients(X, y), net.dtype, 10)
    assert_all_close(net.gradients(given, y).parameters, model.gradients(X, y), net.dtype, 10)
    training = {"epochs": 1, "batch_size": batch_size, "optimizer": optimizer, "clip_norm": 5}
    assert_close(net.fit(given, y, **training).loss, model.fit(X, y, **training), net.dtype, 100)
    assert_all_close(dict(net.parameters), model.parameters, net.dtype, 100)


@quick
@given(problems("float32"), st.sampled_from(LAYOUTS), st.integers(8, 120), st.integers(2, 3))
def test_neither_layout_nor_threads_nor_copying_changes_a_bit(case, layout, batch_size, threads):
    net, X, y = case
    assert_close(net.linear_outputs(X), reference.Network(net).linear_outputs(X), net.dtype, 5)
    twin = copy.deepcopy(net)
    twin.threads = threads
    net.fit(X, y, epochs=1, batch_size=batch_size)
    engine.set_thread_policy(ThreadPolicy.ALL)
    try:
        twin.fit(layout(X), y, epochs=1, batch_size=batch_size)
        np.testing.assert_array_equal(twin.predict(layout(X)), net.predict(X))
    finally:
        engine.set_thread_policy(ThreadPolicy.TUNED)
    assert bits(twin) == bits(net)
