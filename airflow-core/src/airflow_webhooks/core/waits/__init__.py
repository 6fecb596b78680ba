"""Tasks that wait for a delivery. Locks are taken on task instances, then waits, then records."""
