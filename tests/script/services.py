"""One server on loopback that plays the hub, S3, GCS and the trackers, and notes every request.

It has one file in each service, whose content is `DATA`. Writes get just enough of an answer for a client to send its
next one. `Services.environment` points every client at it, with made-up credentials.
"""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

DATA = b"from the server"
REAL_RUN = "a" * 32
_TIME = "2024-01-01T00:00:00.000Z"
_MD5 = hashlib.md5(DATA)
_GCS_OBJECT = {"kind": "storage#object", "bucket": "bucket", "name": "data/real", "size": str(len(DATA))}
_GCS_OBJECT |= {"md5Hash": base64.b64encode(_MD5.digest()).decode(), "updated": _TIME, "timeCreated": _TIME}
_RUN = {"run_id": REAL_RUN, "run_uuid": REAL_RUN, "experiment_id": "7", "status": "FINISHED"}
_RUN = {"info": _RUN | {"lifecycle_stage": "active", "artifact_uri": "mlflow-artifacts:/7/artifacts"}, "data": {}}
_READS_BY_POST = re.compile("/paths-info|/validate-yaml|/search$")
_SETTINGS_OF_CLIENTS = re.compile(
    "(HF|HUGGING|AWS|GOOGLE|GCS|CLOUDSDK|MLFLOW|DATABRICKS|COMET|WANDB|SWANLAB|NEPTUNE|CLEARML|TRACKIO).*|.*_PROXY",
    re.I,
)


class Services(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def writes(self):
        return [x for x in self.requests if not x.startswith(("GET", "HEAD")) and not _READS_BY_POST.search(x)]

    def environment(self, home):
        addresses = "SERVER HF_ENDPOINT AWS_ENDPOINT_URL STORAGE_EMULATOR_HOST WANDB_BASE_URL SWANLAB_API_HOST"
        addresses += " SWANLAB_WEB_HOST CLEARML_API_HOST CLEARML_WEB_HOST CLEARML_FILES_HOST"
        keys = "HF_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY COMET_API_KEY WANDB_API_KEY SWANLAB_API_KEY"
        keys += " CLEARML_API_ACCESS_KEY CLEARML_API_SECRET_KEY"
        quiet = "HF_HUB_DISABLE_TELEMETRY AWS_EC2_METADATA_DISABLED MLFLOW_DISABLE_TELEMETRY NO_GCE_CHECK DO_NOT_TRACK"
        quiet += " HF_HUB_DISABLE_UPDATE_CHECK"
        neptune = {"api_address": self.url, "api_url": self.url, "api_key": "made-up"}
        return (
            {name: value for name, value in os.environ.items() if not _SETTINGS_OF_CLIENTS.fullmatch(name)}
            | dict.fromkeys(addresses.split(), self.url)
            | dict.fromkeys(keys.split(), "0" * 40)
            | dict.fromkeys(quiet.split(), "true")
            | {
                "HOME": str(home),
                "XDG_CACHE_HOME": str(home / "cache"),
                "AWS_DEFAULT_REGION": "us-east-1",
                "COMET_URL_OVERRIDE": f"{self.url}/clientlib/",
                "COMET_ERROR_TRACKING_ENABLE": "0",
                "COMET_AUTO_LOG_ENV_DETAILS": "0",  # or it asks the clouds' metadata servers
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "NEPTUNE_API_TOKEN": base64.b64encode(json.dumps(neptune).encode()).decode(),
                "WANDB_ERROR_REPORTING": "false",
                # A request for any other host ends here too, and counts as a write.
                "http_proxy": self.url,
                "https_proxy": self.url,
                "no_proxy": "127.0.0.1",
            }
        )

    def handle_error(self, request, client_address):
        """Stay quiet about the clients that the tests kill."""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        address = urlsplit(self.path)
        path, query = unquote(address.path), dict(parse_qsl(address.query))
        self.server.requests.append(f"{self.command} {path or self.path}")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.read(path, query) or self.write(path, body) or self.missing()
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"} | headers
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def read(self, path, query):
        if self.command not in ("GET", "HEAD") and not _READS_BY_POST.search(path):
            return None
        if path.endswith("/b/bucket/o/data/real") and query.get("alt") != "media":
            return 200, _GCS_OBJECT, {}
        if path.endswith(("/bucket/data/real", "/o/data/real", "/artifacts/real")) or "/me/old/resolve/" in path:
            headers = {"ETag": f'"{_MD5.hexdigest()}"', "X-Repo-Commit": "1" * 40}
            return 200, DATA, headers | {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        listed = query.get("prefix", "") in ("data/", "data/real")
        if path.rstrip("/").endswith("/b/bucket/o"):
            return 200, {"kind": "storage#objects", "items": [_GCS_OBJECT] * listed}, {}
        if path.rstrip("/") == "/bucket":
            entry = f"<Key>data/real</Key><Size>{len(DATA)}</Size><LastModified>{_TIME}</LastModified>"
            page = f"<IsTruncated>false</IsTruncated>{f'<Contents>{entry}</Contents>' * listed}"
            return 200, f"<ListBucketResult>{page}</ListBucketResult>".encode(), {}
        answers = {
            "/api/whoami-v2": {"name": "me"},
            "/api/validate-yaml": {},
            "/experiments/get-by-name": {"experiment": {"experiment_id": "7", "lifecycle_stage": "active"}},
            "/experiments/get": {"experiment": {"experiment_id": "7", "lifecycle_stage": "active"}},
            "/runs/get": {"run": _RUN},
            "/runs/search": {"runs": [_RUN]},
            "/logged-models/search": {},
            "/mlflow-artifacts/artifacts": {},
            "/registered-models/get": {"registered_model": {"name": "old"}},
            "/model-versions/get-download-uri": {"artifact_uri": "mlflow-artifacts:/7/artifacts/real"},
        }
        return next(((200, answer, {}) for end, answer in answers.items() if path.endswith(end)), None)

    def write(self, path, body):
        if path == "/api/repos/create":
            return 200, {"url": f"{self.server.url}/me/{json.loads(body)['name']}"}, {}
        if "/preupload/" in path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return 200, {"files": files}, {}
        if path.endswith("/runs/create"):
            return 200, {"run": _RUN}, {}
        return (200, {}, {}) if self.command == "POST" and ("/mlflow/" in path or path == "/api/generate") else None

    def missing(self):
        return 404, {"error": {"code": 404, "message": "not found"}}, {"X-Error-Code": "RepoNotFound"}

    def log_message(self, *arguments):
        """Keep the requests out of the tests' output."""
