"""The example Dags that load folders and that take turns, on a live Airflow."""

import json
from datetime import UTC, datetime, timedelta

import httpx
import psutil

from webhooks_devel import github
from webhooks_devel.senders import make_webhook, s3_record

LIVE_WEBHOOKS = {"minio": {"source_type": "s3"}}


def test_one_dag_loads_each_folder_whole(live):
    began = datetime.now(UTC)

    def write(*files):
        records = [s3_record(name, time=(began + timedelta(seconds=s)).isoformat()) for name, s in files]
        body = json.dumps({"Records": records}).encode()
        headers = dict(make_webhook("s3").signed_request(body).headers)
        httpx.post(f"{live.url}/webhooks/minio", content=body, headers=headers).raise_for_status()

    def loads(count):
        def find():
            runs = live.api.runs("load_partitions")
            return runs if len(runs) >= count else None

        run_ids = [run["dag_run_id"] for run in live.wait_until("the loads", find)]
        return sorted(live.wait_for_log("load_partitions", i, "overwrite", "Overwriting") for i in run_ids)

    write(*((f"orders/dt=01/{n}.parquet", 0) for n in range(250)), ("orders/dt=02/0.parquet", 0))
    write(("users/dt=01/0.parquet", 0), ("orders/dt=01/_SUCCESS", 1), ("users/dt=01/_SUCCESS", 1))
    users = "Overwriting dt=01 of users with {} files"
    assert loads(2) == ["Overwriting dt=01 of orders with 250 files", users.format(1)]
    write(("users/dt=01/late.parquet", 0), ("users/dt=01/next.parquet", 2))
    assert loads(3)[1:] == [users.format(1), users.format(2)]


def test_an_environment_is_built_rebuilt_and_destroyed(live):
    def send(action, sha, dag_id, task_id, start):
        payload = github.pull_request(action, 5, repository="my-org/shop", sha=sha * 40)
        run_id = live.wait_for_run_of(
            dag_id, live.github.send(payload).raise_for_status().json()["delivery_id"]
        )
        return run_id, live.wait_for_log(dag_id, run_id, task_id, start)

    first, said = send("opened", "a", "build_environment", "build", "Building")
    assert said == "Building aaaaaaa for my-org/shop#5"
    second, said = send("synchronize", "b", "build_environment", "build", "Building")
    assert said == "Building bbbbbbb for my-org/shop#5"
    builder = live.api.request("GET", f"/dags/build_environment/dagRuns/{second}/taskInstances/build")["pid"]
    assert psutil.pid_exists(builder)
    last, said = send("closed", "b", "destroy_environment", "destroy", "Destroying")
    assert (said, psutil.pid_exists(builder)) == ("Destroying the environment of my-org/shop#5", False)
    ends = [live.wait_for_run("build_environment", run_id)["state"] for run_id in (first, second)]
    assert [*ends, live.wait_for_run("destroy_environment", last)["state"]] == ["failed", "failed", "success"]
