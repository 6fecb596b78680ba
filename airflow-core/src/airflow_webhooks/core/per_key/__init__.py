"""Runs about one key: what a Dag's ``PerKey`` makes of its queued deliveries."""
