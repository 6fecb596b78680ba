"""How a task says that it waits for a run which it triggers."""

AWAITED_ROUTE = "task-instances/{task_instance_id}/webhook-awaited-run"
AWAIT_KEY = "airflow-webhooks:await-next-run"
"""A task that reads this key of its state store tells its supervisor that it waits for its next child."""
