"""Stopping a cancelled task's work: ``supervisor`` runs in the worker, ``runner`` in the task's process."""
