"""Airflow lists a connection type only if a hook class stands behind it."""

from __future__ import annotations

from airflow.sdk import BaseHook

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE, DISPLAY_NAME


class InboundWebhookHook(BaseHook):
    conn_type = CONNECTION_TYPE
    hook_name = DISPLAY_NAME
    conn_name_attr = "webhook_conn_id"
    default_conn_name = "webhook_default"
