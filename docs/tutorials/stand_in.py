"""Plays GitHub and Slack for the tutorials: it prints what Airflow sends, and answers that all went well."""

import itertools
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

message_numbers = itertools.count(1)


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {"ok": True}
        if "/statuses/" in self.path:
            commit = self.path.rpartition("/")[2][:7]
            print(f"GitHub: {commit} {body['context']} {body['state']}: {body['description']}", flush=True)
        else:
            ts = body.get("ts") or f"1800000000.{next(message_numbers):06}"
            answer |= {"channel": "C0DEPLOYS", "ts": ts}
            print(f"Slack: message {ts}: {body['text']}", flush=True)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8099), StandIn).serve_forever()
