"""The endpoint that senders post to."""
