"""Our part of the scheduler's loop."""
