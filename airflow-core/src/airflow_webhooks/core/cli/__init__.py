"""``airflow webhooks``: one module per command, listed in ``definition``."""
