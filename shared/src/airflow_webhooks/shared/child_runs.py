"""How a task says that it waits for a run which it triggers."""

AWAITED_ROUTE = "task-instances/{task_instance_id}/webhook-awaited-run"
