"""A delivery's record, its place in the order, and its outcome."""
