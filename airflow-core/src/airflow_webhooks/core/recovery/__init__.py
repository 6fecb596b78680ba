"""Asking GitHub and GitLab again for the deliveries that never arrived."""
