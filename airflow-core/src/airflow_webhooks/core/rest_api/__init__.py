"""The REST API, which only reads."""
