"""The ways in which an OpenMP library can fail in its user's process."""

import importlib.util
import os
import platform
import sys
import textwrap

import pytest

from fusemlp._engine import cores, loader, special
from fusemlp._engine.loader import native as engine
from isolation import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_openmp = pytest.mark.skipif(not engine.has_openmp, reason="needs OpenMP")

TRAIN = """
    import hashlib, signal
    engine.set_thread_policy(ThreadPolicy.ALL)

    def train(threads, output=None):
        signal.alarm(60)  # ends a child that hangs
        net, X, y = problem([150, fm.Dropout(0.2), 70], output, rows=300, threads=threads)
        net.fit(X, y, epochs=2)
        return hashlib.sha256(net.linear_outputs(X).tobytes()).hexdigest()
"""


def test_a_child_and_a_grandchild_forked_after_a_threaded_fit_get_the_same_results():
    script = """
        from cases import OUTPUTS
        before = thread_count()
        wanted = train(3), train(3, OUTPUTS["custom"])
        assert thread_count() > before
        for generation in range(2):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                assert train(3) == wanted[0]
                break
            assert (train(3), train(3, OUTPUTS["custom"])) == wanted
    """
    run(TRAIN, script)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_serves_a_trained_model(method):
    run(f"""
        import multiprocessing
        engine.set_thread_policy(ThreadPolicy.ALL)
        net, X, y = problem([150], rows=300, threads=2)
        net.fit(X, y, epochs=1)
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            found = pool.apply_async(net.predict_proba, [X]).get(60)
        assert (found == net.predict_proba(X)).all()
    """)


def test_a_child_forked_while_other_threads_predict_and_fit_can_do_both():
    run("""
        import signal, threading
        net, X, y = problem([300, 300], rows=40, threads=1)
        started, done = threading.Event(), threading.Event()

        def serve():
            while not done.is_set():
                net.predict_proba(X[:1])

        def fit():
            net.fit(X, y, epochs=10**9, callbacks=[lambda *_: started.set() or done.is_set()])

        for work in (serve, serve, fit):
            threading.Thread(target=work, daemon=True).start()
        started.wait()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                net.predict_proba(X)
                net.fit(X, y, epochs=1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        for thread in threading.enumerate()[1:]:
            thread.join()
    """)


@pytest.mark.parametrize(
    "variables",
    [
        {"OMP_THREAD_LIMIT": "1"},
        {"OMP_THREAD_LIMIT": "2"},
        {"OMP_DYNAMIC": "true"},
        {"OMP_MAX_ACTIVE_LEVELS": "0"},
    ],
    ids=str,
)
def test_fewer_threads_than_asked_give_the_same_bits(variables):
    run(TRAIN, "assert train(7) == train(1)", **variables)


@needs_openmp
def test_a_fit_inside_another_parallel_region_gives_the_same_bits():
    pytest.importorskip("threadpoolctl")
    script = """
        import ctypes, threadpoolctl
        (pool,) = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
        found, alarm, signal.alarm = [], signal.alarm(60), lambda seconds: None
        body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(train(3)))
        ctypes.CDLL(pool["filepath"]).GOMP_parallel(body, None, 2, 0)
        assert found == [train(1)] * 2
    """
    run(TRAIN, script)


@pytest.mark.parametrize(
    ("limit", "variables"),
    [
        ("", {"OMP_NUM_THREADS": "1"}),
        ("import threadpoolctl; threadpoolctl.threadpool_limits(1)", {}),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}),
        ("fm._engine.cores.quota = lambda: fm._engine.cores.Quota(1)", {}),
    ],
    ids=["OMP_NUM_THREADS", "threadpoolctl", "affinity", "quota"],
)
def test_the_default_obeys_a_limit_and_an_explicit_count_overrides_it(limit, variables):
    pytest.importorskip("threadpoolctl")
    script = """
        before = thread_count()
        train(None)
        assert (problem()[0].threads, thread_count()) == (1, before)
        train(2)
        assert thread_count() == before + 1
    """
    run(TRAIN, limit, script, **variables)


@pytest.mark.parametrize(
    ("listing", "files", "count"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/jobs/a", {"jobs/cpu.max": "300 100", "jobs/a/cpu.max": "800 100"}, 3),
        ("4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 5),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_cpu_quota_is_read_from_control_groups(listing, files, count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name, text in {**files, "listing": listing}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(str(tmp_path), str(tmp_path / "listing")).cores == count


@pytest.mark.parametrize("call", ["fit(X, y, epochs=1, average=0.9)", "predict(X)", "loss(X, y)"])
def test_ctrl_c_is_heard_and_leaves_a_usable_model(call):
    run(f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        net, X, y = problem([2000] * 3, threads=2)
        X, y = np.broadcast_to(X[0], (5 * 10**6, 11)), np.zeros(5 * 10**6, np.uint8)
        run_block = net._model.runtime._fill

        def run_short_block(evaluator, inputs, rows, *targets):
            # Python hears a signal only between calls of the engine.
            assert len(X[rows]) * net._model.layout.count < 2**32
            return run_block(evaluator, inputs, rows, *targets)

        net._model.runtime._fill = run_short_block
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            net.{call}
            raise AssertionError("not interrupted")
        except KeyboardInterrupt:
            assert net.steps_trained < 2000
            assert np.isfinite(net.fit(X[:9], y[:9], epochs=1).loss).all()
    """)


def test_very_many_rows_are_shuffled_in_pieces_so_that_ctrl_c_is_heard(monkeypatch):
    whole, pieces, permute = special.shuffled(5000, 1, 2), [], engine.permute
    monkeypatch.setattr(special, "_SHUFFLE_ROWS", 2000)
    monkeypatch.setattr(engine, "permute", lambda *x: (pieces.append(x[3:]), permute(*x)))
    assert (special.shuffled(5000, 1, 2) == whole).all()
    assert pieces == [(0, 2000), (2000, 4000), (4000, 5000)]


def test_ctrl_c_leaves_the_weights_of_a_whole_number_of_steps():
    run("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (net, X, y), (twin, _, _) = (problem([200, 200], rows=6400, threads=2) for _ in range(2))
        timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
        settings = {"batch_size": 64, "shuffle": False}
        start = lambda _, history: history.epochs == 1 and timer.start()
        try:
            net.fit(X, y, epochs=10**9, callbacks=[start], **settings)
        except KeyboardInterrupt:
            rows = np.arange(net.steps_trained * 64) % len(X)
        twin.fit(X[rows], y[rows], epochs=1, **settings)
        assert bits(net) == bits(twin)
    """)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses the constants of x86-64")
def test_the_callers_floating_point_mode_is_untouched():
    script = """
        import ctypes
        libm = ctypes.CDLL("libm.so.6")

        def mode():
            # The SSE control register, without its flags of past exceptions.
            fields = (ctypes.c_uint32 * 8)()
            libm.fegetenv(fields)
            return fields[7] & ~0x3F

        wanted = mode()
        import fusemlp as fm
        from cases import problem, quartic
        assert mode() == wanted
        fm._engine.loader.native.set_thread_policy(fm._engine.specs.ThreadPolicy.ALL)

        def cost(z, y):
            assert sys.float_info.min / 2 > 0
            return quartic(z, y)

        for rounding in (0, 0x800):
            libm.fesetround(rounding)
            wanted = mode()
            for threads in (1, 2):
                net, X, y = problem([90], fm.CustomCost(cost), threads=threads)
                net.fit(X, y), net.predict(X), net.gradients(X, y)
                assert mode() == wanted
    """
    run(script, bare=True)


PEERS = {
    "torch": "import torch; (torch.ones(300, 300) @ torch.ones(300, 300)).exp()",
    "sklearn": "from sklearn.cluster import KMeans; KMeans(2).fit([[x] for x in range(999)])",
    "lightgbm": (
        "import lightgbm, numpy; data = lightgbm.Dataset(numpy.eye(50), numpy.arange(50.0));"
        "lightgbm.train({'verbose': -1}, data, 2)"
    ),
}
OURS = """
    import fusemlp as fm
    from cases import bits, problem
    fm._engine.loader.native.set_thread_policy(fm._engine.specs.ThreadPolicy.ALL)
    nets = [problem([150], rows=300, threads=threads) for threads in (1, 2)]
    for net, X, y in nets:
        net.fit(X, y, epochs=1)
    assert bits(nets[0][0]) == bits(nets[1][0])
"""


@pytest.mark.parametrize("peer", PEERS)
def test_another_openmp_library_may_come_first(peer):
    if peer == "torch" and importlib.util.find_spec(peer) is None:
        pytest.skip("needs PyTorch, which is too large for the test extra")
    run(PEERS[peer], OURS, bare=True)


def test_other_openmp_libraries_may_come_later():
    peers = [code for name, code in PEERS.items() if importlib.util.find_spec(name)]
    run(OURS, *peers, OURS, bare=True)


IN_CHILD = """
    import signal

    def in_child(code):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            exec(code, globals())
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""
BOOST = PEERS["lightgbm"].replace("'verbose': -1", "'verbose': -1, 'num_threads': 2")
OWN = textwrap.dedent(OURS)


@needs_openmp
@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ([BOOST], [OWN]),
        ([OWN], [BOOST, OWN]),
        ([BOOST, OWN], [OWN, BOOST]),
        ([OWN, BOOST], [BOOST, OWN]),
    ],
    ids=["first_import_in_the_child", "peer_first_used_in_the_child", "peer_first", "ours_first"],
)
def test_neither_library_hangs_in_a_child_or_a_grandchild(parent, child):
    work = "\n".join(child)
    run(
        IN_CHILD,
        *parent,
        f"in_child({work + chr(10) + f'in_child({work!r})'!r})",
        *parent,
        bare=True,
    )


@pytest.mark.parametrize("parent", [OWN, BOOST, ""], ids=["ours", "peer", "nothing"])
def test_a_child_keeps_its_threads_between_calls(parent):
    """Starting them for each call would make it several times slower than its parent."""
    child = OWN + textwrap.dedent("""
        net, X, _ = nets[1]
        threads = set(os.listdir("/proc/self/task"))
        for _ in range(20):
            net.predict(X)
        assert len(threads) > 1 and set(os.listdir("/proc/self/task")) == threads
    """)
    run(IN_CHILD, parent, f"in_child({child!r})", bare=True)


def test_a_long_shuffle_works_after_the_main_thread_has_ended():
    assert (
        run("""
        import threading

        def train():
            threading.main_thread().join()
            rows = 2**21 + 1
            net = fm.MLP(1, [], fm.Gaussian())
            net.fit(np.ones((rows, 1)), np.ones(rows), epochs=1, batch_size=4096)
            print("trained")

        threading.Thread(target=train).start()
    """)
        == "trained"
    )


@pytest.mark.parametrize("first", ["", "import sklearn.cluster"])
def test_pinning_by_openmp_leaves_an_ensemble_all_the_cores(first):
    script = """
        import fusemlp as fm
        from fusemlp.sklearn import TabularRegressor
        allowed = min(fm._engine.cores.count_physical(cores), fm._engine.cores.quota().cores)
        assert fm.MLP(1, [], fm.Gaussian()).threads == allowed
        masks, fit = [], fm.MLP.fit
        fm.MLP.fit = lambda *x, **y: masks.append(os.sched_getaffinity(0)) or fit(*x, **y)
        TabularRegressor(2, epochs=1).fit([[x] for x in range(20)], range(20))
        assert masks and all(mask == cores for mask in masks), masks
    """
    run("cores = os.sched_getaffinity(0)", first, script, bare=True, OMP_PROC_BIND="true")


def test_a_worker_that_openmp_has_pinned_gets_all_the_cores_back():
    script = """
        import numpy as np
        import fusemlp as fm
        from fusemlp.sklearn.tabular._ensemble.jobs import scheduler

        def train(*_):
            mask, net = os.sched_getaffinity(0), fm.MLP(256, [256], fm.Gaussian(), threads=2)
            net.fit(np.ones((512, 256)), np.arange(512), epochs=1, batch_size=512)
            return mask

        scheduler.train_network, workers = train, scheduler.Scheduler(2)
        masks = [workers._submit(None, None, 1, 2).future.result() for _ in range(6)]
        assert all(mask == cores for mask in masks), masks
    """
    run("cores = os.sched_getaffinity(0)", script, bare=True, OMP_PROC_BIND="true")


def test_the_best_engine_that_was_built_is_imported():
    script = """
        import importlib.util
        find = importlib.util.find_spec
        importlib.util.find_spec = lambda name, *x: None if ".avx" in name else find(name, *x)
        import fusemlp
        fusemlp.show_config()
    """
    if not loader.is_built("baseline"):
        pytest.skip("needs the baseline engine")
    assert "instruction set: baseline" in run(script, bare=True, FUSEMLP_ISA="")


def test_teams_of_changing_sizes_reuse_their_threads():
    run("""
        engine.set_thread_policy(ThreadPolicy.ALL)
        nets = [problem(rows=64, threads=threads) for threads in (6, 2, 4)]
        seen = set()
        for net, X, y in nets * 5:
            net.predict(X), net.fit(X, y, epochs=1)
            seen |= set(os.listdir("/proc/self/task"))
        assert len(seen) == 6, seen
    """)


def test_a_blas_that_is_loaded_later_is_limited_too():
    script = """
        from fusemlp._engine.cores import one_blas_thread
        with one_blas_thread():
            pass
        import scipy.linalg, threadpoolctl
        with one_blas_thread():
            pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert {x["num_threads"] for x in pools} == {1}, pools
    """
    run(script, OPENBLAS_NUM_THREADS="2")
