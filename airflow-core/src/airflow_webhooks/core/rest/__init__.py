"""The REST API under ``/inbound-webhooks/api``. The pages show what its functions return."""
