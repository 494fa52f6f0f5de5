"""A stand-in on loopback for the W&B server, which cannot be installed. The client is the real one.

It answers what the client asks, and keeps a run's history as lines at the offsets it is given.
"""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: By project and id.
        self.runs = defaultdict(
            lambda: SimpleNamespace(lines={}, config="{}", summary="{}", exit_codes=[], posts=0)
        )
        #: Requests whose path holds this text get an error.
        self.down = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # A client that has given up.

    def rows(self, key):
        return [json.loads(line) for _, line in sorted(self.runs[key].lines.items())]

    def stream(self, key, body):
        run, files = self.runs[key], body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines.update(enumerate(history["content"], history["offset"]))
            run.posts += 1
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        if body.get("complete"):
            run.exit_codes.append(body["exitcode"])
        return {}

    def answer(self, query, given):
        name = given.get("name") or given.get("run") or given.get("runName")
        key = (given.get("project"), name)
        project = {"id": "p", "name": key[0], "entity": {"id": "e", "name": "team"}}
        match re.search(r"(?:query|mutation) (\w+)", query)[1]:
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                user = {"id": "u", "entity": "team", "username": "u", "flags": "{}"}
                return {"viewer": user | {"teams": {"edges": []}}}
            case "UpsertBucket":
                run = self.runs[key]
                run.config = given.get("config") or run.config
                bucket = {"id": name, "name": name, "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.lines)}}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "ProbeRunInput":
                return {"RunType": {"fields": []}}
            case "CreateRunFiles":
                files = [{"name": f, "uploadUrl": f"{self.url}/upload"} for f in given["files"]]
                return {"createRunFiles": {"runID": name, "uploadHeaders": [], "files": files}}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self.described(key)}}
            case "Run" | "RunHistoryKeys":
                return {"project": {"run": self.described(key)}}
            case "RunParquetHistory":
                live = [{"_step": row["_step"]} for row in self.rows(key)]
                history = {"parquetUrls": [], "liveData": live}
                return {"project": {"run": {"parquetHistory": history}}}
            case "HistoryPage":
                rows = self.rows(key)[given["minStep"] : given["maxStep"]]
                return {"project": {"run": {"history": [json.dumps(row) for row in rows]}}}
        return {}

    def described(self, key):
        if key not in self.runs:
            return None
        run, rows = self.runs[key], self.rows(key)
        return {
            "id": key[1],
            "name": key[1],
            "state": "finished",
            "sweepName": None,
            "systemMetrics": "{}",
            "config": run.config,
            "summaryMetrics": run.summary,
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "historyKeys": {"lastStep": rows[-1]["_step"] if rows else -1},
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.server.down is not None and self.server.down in self.path:
            status = 503
        elif self.path.endswith("/file_stream"):
            answer = self.server.stream(tuple(self.path.split("/")[-3:-1]), json.loads(body))
        elif self.path == "/graphql":
            asked = json.loads(body)
            answer = {"data": self.server.answer(asked["query"], asked.get("variables") or {})}
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
