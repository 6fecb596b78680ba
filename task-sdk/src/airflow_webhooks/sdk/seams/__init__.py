"""
Wrappers on Airflow's functions, one module per Airflow component.

Every module here is imported during ``import airflow``. So at its top it imports only ``shared``, and each
wrapper imports what it calls when it runs.
"""
