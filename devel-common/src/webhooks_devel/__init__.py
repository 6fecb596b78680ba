"""Fixtures for tests, benchmarks and the demo. Not part of the wheel."""
