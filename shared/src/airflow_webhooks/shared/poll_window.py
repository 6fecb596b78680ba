"""What a polling task and the API server agree on."""

ARGUMENT = "response_poll_window"

# A task writes this XCom before it asks. A mapped task's window is not known until it runs, so the serialized
# Dag could not tell the API server.
XCOM_KEY = "response_poll_window_seconds"
