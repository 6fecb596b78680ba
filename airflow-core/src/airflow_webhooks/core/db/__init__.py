"""Our tables, their migrations and cleaning, and the ways in which we read and write."""
