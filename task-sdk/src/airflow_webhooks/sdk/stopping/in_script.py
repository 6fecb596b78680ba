"""
A cancel inside the interpreter that ``@task.virtualenv`` or ``@task.external_python`` starts.

This file's text goes into the script. That interpreter may be an old one, and have none of our packages.
"""


def interrupt_on_cancel(log_descriptor: int) -> None:
    import gc
    import os
    import signal
    import socket
    import sys
    import traceback
    from typing import Any, NoReturn

    class TaskCancelled(KeyboardInterrupt):
        """``except Exception`` lets it pass, and so does an event loop."""

    pid, is_stopping = os.getpid(), False
    try:
        log_socket = socket.socket(fileno=log_descriptor)
        log_socket.set_inheritable(False)
    except OSError:  # A launcher in between has closed it. The task must still run.
        return

    def is_cancelled() -> bool:
        try:
            return bool(log_socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:
            return False

    def on_sigterm(signum: int, frame: Any) -> None:
        nonlocal is_stopping
        if os.getpid() != pid or not is_cancelled():
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)
        if is_stopping:
            return
        is_stopping = True
        senders = [
            caller
            for caller, _ in traceback.walk_stack(frame)
            if caller.f_globals.get("__name__") == "airflow.sdk.execution_time.comms"
        ]
        if not senders:
            stop()
        # A message to the supervisor is under way. Stop only after the answer has been read, or the next
        # message would get this answer.
        sys.setprofile(lambda caller, event, _: caller is senders[-1] and event == "return" and stop())

    def stop() -> NoReturn:
        pools = sys.modules.get("concurrent.futures.thread")
        for found in gc.get_objects() if pools else ():
            if pools and issubclass(type(found), pools.ThreadPoolExecutor):
                abandon(found)
        sys.excepthook = leave
        raise TaskCancelled

    def abandon(pool: Any) -> None:
        shutdown = pool.shutdown
        dropping = {"cancel_futures": True} if sys.hexversion >= 0x03090000 else {}
        pool.shutdown = lambda *_, **__: shutdown(wait=False, **dropping)

    def leave(*error: Any) -> None:
        """Exit at once. In a normal exit, Python would wait for the task's threads."""
        try:
            traceback.print_exception(*error)
            sys.stdout.flush()
        finally:
            os._exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, on_sigterm)
