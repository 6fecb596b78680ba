import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_webhooks.sdk.stopping.task_runner import abandon_thread_pools, tracking_thread_pools


class Stop(BaseException):
    pass


@pytest.mark.parametrize("waiting_in", ["result", "shutdown"])
def test_an_interrupted_task_drops_its_pools_queue_and_does_not_wait(waiting_in):
    main, stopped, go_on, jobs = threading.get_ident(), [], threading.Event(), []

    def stop(_, frame):
        if not stopped and any(
            caller.f_code.co_name == waiting_in for caller, _ in traceback.walk_stack(frame)
        ):
            stopped.append(True)
            abandon_thread_pools()
            raise Stop

    def first():
        while not go_on.wait(0.01):
            if not stopped:
                signal.pthread_kill(main, signal.SIGUSR1)

    def task():
        with ThreadPoolExecutor(1) as pool:
            jobs.extend([pool.submit(first), pool.submit(print), pool.submit(print)])
            if waiting_in == "result":
                jobs[0].result()

    earlier = signal.signal(signal.SIGUSR1, stop)
    try:
        with tracking_thread_pools(), pytest.raises(Stop):
            task()
        assert [(job.running(), job.cancelled()) for job in jobs] == [(True, False)] + [(False, True)] * 2
    finally:
        go_on.set()
        jobs[0].result()
        signal.signal(signal.SIGUSR1, earlier)
