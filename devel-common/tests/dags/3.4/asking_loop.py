"""A loop that asks a person in each pass, inside a poll window."""

from datetime import timedelta

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import DAG, task_group

with DAG("asking_loop", default_args={"response_poll_window": timedelta(minutes=15)}):

    @task_group
    def rounds():
        HITLOperator(task_id="ask", subject="Done?", options=["again", "done"])

    rounds.loop(max_iterations=2, until=lambda loop: loop.result["chosen_options"] == ["done"])
