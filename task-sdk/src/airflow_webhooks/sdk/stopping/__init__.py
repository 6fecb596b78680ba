"""
Stopping a cancelled task's work: ``supervisor`` runs in the worker, ``task_runner`` in the task's process.
``dag_processor`` is for a task that has none.

The supervisor tells the task of a cancel back along the log's socket, before the signal. Nothing else travels
that way, and the socket reaches a task behind ``sudo`` too. The socket for messages will not do: only the
task starts a round trip, and a signal can land in the middle of one.
"""
