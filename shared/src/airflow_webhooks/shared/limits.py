"""Lengths that both a Dag author's input and a database column are held to."""

WEBHOOK_NAME_LENGTH = 64
CONF_KEY_LENGTH = 250
DELIVERY_ID_LENGTH = 255
EVENT_LENGTH = 255
TOPIC_LENGTH = 1300
"""A topic is its asset's name and URI. Airflow indexes the two together, and PostgreSQL takes 2,704 bytes."""
OFFERED_TOPIC_LENGTH = 1500
"""Airflow's limit on an asset's name. A Dag can schedule on a plain asset that is named like a topic."""
TEXT_LENGTH = 1024
"""Of a correlation key, a path and an attribute's value."""
PATH_SEGMENTS = 32
