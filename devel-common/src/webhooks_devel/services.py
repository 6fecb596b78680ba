"""Stand-ins on loopback for the services that the example Dags call: Slack, and a vendor that runs jobs."""

from __future__ import annotations

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import urlencode

import httpx
from slack_sdk.signature import SignatureVerifier

from webhooks_devel.github import SECRET, Json
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT

API_KEY = "xoxb-the-stand-ins-key"


class _Service:
    def __init__(self) -> None:
        service, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_known = self.headers["Authorization"] == f"Bearer {API_KEY}"
                with lock:
                    answer = json.dumps(service.answer(self.path, body) if is_known else {}).encode()
                self.send_response(200 if is_known else 401)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.05,))
        self.url = f"http://{HOST}:{self._server.server_port}"

    def answer(self, path: str, body: Json) -> Json:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


class Vendor(_Service):
    """It takes only a callback URL for each job, and repeats that URL in all that it says."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[str, Json] = {}
        """By their files."""

    def answer(self, path: str, body: Json) -> Json:
        if path == "/jobs":
            job = {"id": f"job-{len(self.jobs)}", "status": "starting", "cancels": 0, **body}
            return self.jobs.setdefault(body["file"], job)
        [job] = (job for job in self.jobs.values() if path == f"/jobs/{job['id']}/cancel")
        job.update(status="canceled", cancels=job["cancels"] + 1)
        return job

    def report(self, file: str, **news: str) -> httpx.Response:
        job = self.jobs[file]
        job.update(news)
        return httpx.post(job["callback_url"], json=job, trust_env=False, timeout=TIMEOUT)


class Slack(_Service):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Json] = []

    def answer(self, path: str, body: Json) -> Json:
        if path == "/chat.postMessage":
            # Slack takes a channel's name, and answers with its id.
            place = {
                "channel": f"C{body['channel'][1:].upper()}",
                "ts": f"1800000000.{len(self.messages):04}00",
            }
            self.messages.append(body | place)
            return {"ok": True, **place}
        for message in self.messages:
            if path == "/chat.update" and (message["channel"], message["ts"]) == (
                body["channel"],
                body["ts"],
            ):
                message.update(body)
                return {"ok": True}
        return {"ok": False, "error": "message_not_found"}

    def find(self, words: str) -> Json | None:
        return next((message for message in self.messages if words in message["text"]), None)

    def click(self, webhook_url: str, message: Json, user: str, label: str) -> httpx.Response:
        """Press one of a message's buttons."""
        buttons = (element for block in message["blocks"] for element in block.get("elements", ()))
        [action] = (button["action_id"] for button in buttons if button["text"]["text"] == label)
        body = urlencode({"payload": json.dumps(click(message["channel"], message["ts"], user, action))})
        now = str(int(time.time()))
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "X-Slack-Request-Timestamp": now,
            "X-Slack-Signature": SignatureVerifier(SECRET).generate_signature(timestamp=now, body=body) or "",
        }
        return httpx.post(webhook_url, content=body, headers=headers, trust_env=False, timeout=TIMEOUT)


def click(channel: str, ts: str, user: str, action: str) -> Json:
    return {
        "type": "block_actions",
        "user": {"id": user, "team_id": "T1"},
        "team": {"id": "T1"},
        "container": {"type": "message", "channel_id": channel, "message_ts": ts},
        "actions": [{"type": "button", "action_id": action, "action_ts": f"{time.time():.6f}"}],
    }
