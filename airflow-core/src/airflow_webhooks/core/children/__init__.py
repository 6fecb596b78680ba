"""Runs that tasks trigger: what they inherit, and who waits for them."""
