"""Getting a run's deliveries to its tasks and callbacks, so that each pays only for what it reads."""
