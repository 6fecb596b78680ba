"""From a delivery to the runs that it starts."""
