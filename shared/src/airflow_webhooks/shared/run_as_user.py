"""What a task with ``run_as_user`` and its supervisor agree on."""

FEATURE = "run_as_user"

KEY = "airflow_webhooks.events_kept_by_supervisor"
"""An XCom key that the supervisor answers for itself, and the mark on a start-up message that needs it."""
