"""
Stopping a cancelled task's work.

``supervisor`` runs in the worker and ``task_runner`` in the task's process. ``dag_processor`` runs the
callbacks of a cancelled task that had no process.

Before it sends the signal, the supervisor tells the task of the cancel by writing to the task's log socket.
Nothing else travels in that direction, and the socket also reaches a task behind ``sudo``. The socket for
messages will not do: only the task can start a round trip on it, and a signal can land in the middle of a
round trip.
"""
