"""A cancelled run is traced and timed as any finished run is."""

from unittest import mock

import pytest
from airflow.models import dagrun
from airflow.sdk import DAG
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from webhooks_devel.dags import CLOSED, LABELED, Work


@pytest.mark.parametrize("has_teardown", [False, True])
def test_it_has_one_span_and_one_duration(
    has_teardown, start, cancel, stage, scheduler, session, monkeypatch
):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(dagrun, "tracer", provider.get_tracer("test"))
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        last = Work(task_id="last")
        Work(task_id="first") >> (last.as_teardown() if has_teardown else last)
    run = start(dag)
    run.context_carrier = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}  # Sampled.
    stage.put(run, {"first": "awaiting_input"})
    with mock.patch.object(dagrun, "stats") as stats:
        cancel()
        if has_teardown:
            assert spans.get_finished_spans() == ()
            stage.put(run, {"last": "success"})
        scheduler.step(3)
    assert [(s.name, s.status.is_ok) for s in spans.get_finished_spans()] == [("dag_run.d", False)]
    durations = [c.kwargs["dt"] for c in stats.timing.call_args_list if c.args[0] == "dagrun.duration.failed"]
    assert durations == [run.end_date - run.start_date]
