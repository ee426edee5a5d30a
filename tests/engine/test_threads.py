"""Threads, on any system. test_processes.py has what needs Linux."""

import threading

import pytest

from cases import bits, problem
from fusemlp._engine import default_threads
from isolation import run


def test_a_thread_count_can_be_set_and_unset():
    net, _, _ = problem(threads=9)
    assert net.threads == 9
    net.threads = None
    assert net.threads == default_threads()


@pytest.mark.parametrize("call", ["predict_proba(X)", "fit(X, y, epochs=1)"])
def test_the_process_may_end_while_a_daemon_thread_is_in_the_engine(call):
    run(f"""
        import threading, time
        net, X, y = problem([300, 300], rows=5000, threads=1)
        started = threading.Event()

        def work():
            while True:
                net.{call}
                started.set()

        class Lingers:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        threading.Thread(target=work, daemon=True).start()
        started.wait()
        time.sleep(0.005)
        sys.lingers = Lingers()
    """)


def test_an_exception_in_a_cost_or_a_callback_reaches_the_caller_and_training_goes_on():
    run("""
        import pytest
        from cases import quartic
        engine.set_thread_policy(ThreadPolicy.ALL)
        fuse = []

        def cost(z, y):
            if fuse and (error := fuse.pop()):
                raise error
            return quartic(z, y)

        def callback(net, history):
            raise error

        for error in (KeyError("mine"), KeyboardInterrupt(), MemoryError(), ValueError("mine")):
            net, X, y = problem([90], fm.CustomCost(cost), threads=3)
            twin, _, _ = problem([90], fm.CustomCost(quartic), threads=1)
            fuse[:] = [error, None, None]
            for callbacks in ([], [callback]):
                with pytest.raises(type(error)) as caught:
                    net.fit(X, y, epochs=10, shuffle=False, callbacks=callbacks)
                assert caught.value is error
            net.fit(X, y, epochs=1, shuffle=False)
            steps = 2 if isinstance(error, ValueError | MemoryError) else 4
            twin.fit(X, y, epochs=steps, shuffle=False)
            assert bits(net) == bits(twin), error
    """)


@pytest.mark.skipif(default_threads() < 2, reason="needs two cores")
def test_the_default_follows_omp_num_threads_and_threadpoolctl():
    assert run("print(problem()[0].threads)", OMP_NUM_THREADS="1") == "1"
    script = """
        from threadpoolctl import threadpool_limits
        net = problem()[0]
        with threadpool_limits(1, "openmp"):
            assert net.threads == 1
        assert net.threads > 1
    """
    run(script)


def test_threads_that_come_and_go_each_get_a_team(engine):
    found = []

    def train(threads):
        net, X, y = problem([90], threads=threads)
        net.fit(X, y, epochs=1)
        found.append(bits(net))

    train(1)
    for _ in range(10):
        callers = [threading.Thread(target=train, args=(x,)) for x in (2, 3, 2)]
        for step in (threading.Thread.start, threading.Thread.join):
            for caller in callers:
                step(caller)
    assert found == found[:1] * 31


def test_a_team_that_has_gone_to_sleep_is_woken(engine):
    net, X, _ = problem([90], rows=300, threads=2)
    wanted = net.predict_proba(X).tobytes()
    for pause in range(60):
        threading.Event().wait(0.0015 + pause * 2e-5)
        assert net.predict_proba(X).tobytes() == wanted
