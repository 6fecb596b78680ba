"""What the API server and a task say of a webhook's connection that Dag code may not read."""

FEATURE = "keeping secrets from tasks"


def why_unreadable(conn_id: str) -> str:
    return (
        f"Dag code cannot read the connection {conn_id!r} of an inbound webhook, because its secret lets "
        "anyone forge a delivery. To allow it, set the connection's extra readable_by_tasks to true."
    )
