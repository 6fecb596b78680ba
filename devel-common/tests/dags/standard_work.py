"""Each way of running work that the standard provider has. What cleans up says so in the task's log."""

import sys
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.operators.python import ExternalPythonOperator, PythonOperator
from airflow.providers.standard.sensors.bash import BashSensor
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor, WaitSensor
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, get_webhook_cancel, task

from webhooks_devel import marks

BARE_PYTHON = {"python": sys._base_executable, "expect_airflow": False}


def work(name):
    import os
    import time
    from concurrent.futures import ThreadPoolExecutor

    try:
        with ThreadPoolExecutor(1) as pool, open(f"{os.environ['WEBHOOKS_MARKS']}/{name}.mark", "a") as mark:
            job = pool.submit(time.sleep, 600)
            print(os.getpid(), file=mark, flush=True)
            job.result()
    except Exception:
        print("Swallowed")
    finally:
        time.sleep(0.5)
        print("Cleaned", "up" if os.path.exists(__file__) else "without its files")


def talk():
    """Is nearly always in a round trip, on the socket that it shares with the task's own process."""
    import os

    from airflow.sdk import Variable, get_webhook_cancel

    from webhooks_devel import marks

    try:
        marks.leave("standard_talking", os.getpid())
        while True:
            Variable.get("standard_missing", None)
    finally:
        print("Cleaned", "up" if get_webhook_cancel().scope == "run" else "wrongly")


def script(name):
    return f"""
        trap 'sleep 0.5; echo Cleaned "up"; exit 1' TERM
        echo $$ >> ${marks.FOLDER_VARIABLE}/standard_{name}.mark
        sleep 600
    """


def seen():
    cancel = get_webhook_cancel()
    return [cancel.cause, cancel.scope, cancel.delivery.delivery_id] if cancel else []


def note(context):
    marks.leave(f"standard {context['ti'].task_id} callback", [context.get("reason"), *seen()])


class Asking(BaseOperator):
    def execute(self, context):
        try:
            marks.leave("standard asking", seen())
            marks.hold("standard_asking")
        finally:
            marks.leave("standard asking", seen())

    def on_kill(self):
        marks.leave("standard asking", seen())


def standard(dag_id):
    match = {"action": "closed", "repository": f"standard/{dag_id}"}
    return DAG(
        dag_id,
        schedule=WebhookTopic(f"github/standard/{dag_id}/pull_request/labeled"),
        cancel_on=WebhookMatch("github", events=["pull_request"], match=match),
        default_args={"on_failure_callback": note, "email": f"{dag_id}@example.com"},
        max_active_tasks=32,
    )


def working(decorator, name, **arguments):
    return decorator(task_id=name, **arguments)(work)(f"standard_{name}")


with standard("standard_few"):
    working(task.external_python, "external", **BARE_PYTHON)
    working(task.external_python, "signalled", **BARE_PYTHON)
    BashSensor(task_id="bash_sensor", bash_command=script("bash_sensor"))
    teardown = PythonOperator(
        task_id="teardown", python_callable=lambda: marks.leave("standard asking", seen())
    )
    Asking(task_id="asking") >> teardown.as_teardown()

with standard("standard_rest"):
    venv = {"system_site_packages": False, "expect_airflow": False}
    working(task.virtualenv, "virtualenv", **venv)
    working(task.branch_virtualenv, "branch_virtualenv", **venv)
    working(task.branch_external_python, "branch_external", **BARE_PYTHON)
    working(task.branch, "branch")
    working(task.short_circuit, "short_circuit")
    working(task.sensor, "task_sensor")
    ExternalPythonOperator(task_id="talking", python=sys.executable, python_callable=talk)
    PythonOperator(task_id="python", python_callable=work, op_args=["standard_python"])
    PythonSensor(task_id="python_sensor", python_callable=work, op_args=["standard_python_sensor"])
    BashOperator(task_id="bash", bash_command=script("bash"))
    task.bash(task_id="task_bash")(script)("task_bash")

    day = timedelta(days=1)
    TimeDeltaSensor(task_id="poking", delta=day, poke_interval=600)
    WaitSensor(task_id="waiting", time_to_wait=day)
    TimeDeltaSensor(task_id="rescheduling", delta=day, mode="reschedule", poke_interval=600)
    DateTimeSensorAsync(task_id="deferred", target_time=datetime(2999, 1, 1, tzinfo=UTC))
    ApprovalOperator(task_id="approval", subject="Go on?")
