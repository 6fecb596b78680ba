"""A plain Dag, for the tests of the live fixture itself."""

from airflow.sdk import DAG, task

from webhooks_devel import marks


def report(context):
    marks.leave(f"held_task callback {context['run_id']}")


with DAG("held_task", on_success_callback=report):

    @task
    def work(run_id=None, dag_run=None):
        print("working on", dag_run.conf["subject"])
        marks.hold(f"held_task {run_id}")
        return dag_run.conf

    work()
