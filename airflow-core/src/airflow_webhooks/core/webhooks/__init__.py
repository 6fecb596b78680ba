"""A served webhook: its connection and options, and reading its requests."""
