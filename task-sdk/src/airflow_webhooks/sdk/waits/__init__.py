"""Tasks that wait for a delivery."""
