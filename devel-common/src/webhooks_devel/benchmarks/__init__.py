"""Benchmarks, which ``make bench`` runs. Each has a function ``run`` that returns its figures."""
