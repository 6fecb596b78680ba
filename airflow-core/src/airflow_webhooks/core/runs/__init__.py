"""
Three questions about a run, each answered in one place.

``about`` says what the run is about, ``in_force`` which cancels hold for it, and ``work`` whether it still
uses its keys.
"""
