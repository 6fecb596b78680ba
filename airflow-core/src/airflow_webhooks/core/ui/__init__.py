"""The pages, which Airflow's UI shows in a frame. They are rendered on the server."""
