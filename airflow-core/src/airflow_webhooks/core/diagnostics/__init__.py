"""Reading and explaining: ``explain``, ``check`` and the list of deliveries. Nothing here writes."""
