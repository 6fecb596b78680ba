"""Deliveries under faults, and a checker that holds Airflow's state against the sender's log."""
