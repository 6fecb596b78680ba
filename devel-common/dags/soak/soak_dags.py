"""The soak's Dags that every release can run. Each is started by the label of its name."""

from airflow.providers.standard.operators.empty import EmptyOperator

from webhooks_devel.soak.parts import Gate, Work, closed, labelled, pushed, report

with labelled("instant"):
    EmptyOperator(task_id="nothing")

with labelled("idle", cancel_on=closed):
    Work(task_id="serve", pool="no_slots")
    Work(task_id="test", pool="no_slots", cancel_on=pushed, cancel_state="skipped")

with labelled("work", cancel_on=closed, on_failure_callback=report):
    Work(task_id="work")

with labelled("gate", cancel_on=closed, on_failure_callback=report):
    Gate(task_id="gate")
