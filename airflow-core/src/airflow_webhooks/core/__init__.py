"""What runs beside the metadata database: in the API server, scheduler and Dag processor."""
