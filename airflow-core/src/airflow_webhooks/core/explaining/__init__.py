"""Saying why a delivery did, or did not, start, resume or cancel something. Nothing here writes."""
