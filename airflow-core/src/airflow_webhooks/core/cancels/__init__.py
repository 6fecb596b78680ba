"""From a Dag's ``cancel_on`` to a stopped run."""
