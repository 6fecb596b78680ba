"""From a verified delivery to its record and the runs that it starts."""
