"""A served webhook: its connection, its options and its secret."""
