"""Mapped jobs that call back. The job ``held`` does not park until the test releases it."""

from airflow.sdk import DAG, task

from webhooks_devel import marks


def stop(job):
    marks.leave("calling stopped", job)


with DAG("calling"):

    @task.webhook_callback(timeout=600, on_cancel=stop)
    def job(name, callback_url):
        print("Printed", callback_url)
        marks.leave(f"calling {name} url", callback_url)
        if name == "held":
            marks.hold("calling held")
        return {"name": name}

    job.expand(name=task(task_id="names")(lambda: ["held", "marked"])())
