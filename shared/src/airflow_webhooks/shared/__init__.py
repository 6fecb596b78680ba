"""What the SDK and core must agree on. Imports no Airflow."""
