"""Holds back writes to the Hugging Face hub, at two levels of huggingface_hub.

The methods of `HfApi` that send files are skipped whole, since Xet uploads from native code. Every other write passes
through the library's one HTTP session, and is answered there.
"""

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from attnbench.script.offline.wrapping import HUB, Tell, bind, wrap

_NO_COMMIT = "0" * 40
_KINDS = "models|datasets|spaces|kernels|buckets"
# The session also serves InferenceClient, which may talk to the script's own server.
_OF_THE_HUB = re.compile(rf"/api/(repos|collections|{_KINDS})(/|$)|\.git/info/lfs/")
_READS_BY_POST = re.compile(r"/paths-info(/|$)")
_NEEDS_NO_ANSWER = re.compile(r"/(branch|tag|super-squash)/|/(delete|move|settings|secrets|variables|lfs-files/batch)$")
_ABOUT_A_REPO = re.compile(rf"/api/(?P<kind>{_KINDS})/(?P<id>[^/]+/[^/]+)(/(?P<topic>[^/]+).*)?$")
_A_FILE = re.compile(rf"(/(?P<kind>{_KINDS}))?/(?P<id>[^/]+/[^/]+)/resolve/")


def skip_uploads(module: Any, scratch: Path, tell: Tell) -> None:
    def skip(original: Callable[..., None], /, *arguments: Any, **named: Any) -> None:
        tell(HUB)

    def commit(original: Callable[..., Any], api: Any, /, *arguments: Any, **named: Any) -> Any:
        tell(HUB)
        given = bind(original, api, *arguments, **named).arguments
        url = _url(api.endpoint, f"{given['repo_type'] or 'model'}s", given["repo_id"])
        info = module.CommitInfo(
            commit_url=f"{url}/commit/{_NO_COMMIT}",
            commit_message=given["commit_message"] or "",
            commit_description=given["commit_description"] or "",
            oid=_NO_COMMIT,
            pr_url=f"{url}/discussions/1" if given["create_pr"] else None,
            **({"_endpoint": api.endpoint} if hasattr(module.CommitInfo, "_endpoint") else {}),
        )
        return api.run_as_future(lambda: info) if given["run_as_future"] else info

    committing = dict.fromkeys(("create_commit", "upload_folder"), commit)
    sending = dict.fromkeys(("preupload_lfs_files", "upload_large_folder", "_batch_bucket_files"), skip)
    for name, wrapper in (committing | sending).items():
        if hasattr(module.HfApi, name):  # no version has them all
            wrap(module.HfApi, name, wrapper)
            if hasattr(module, name):  # the module's functions are methods that were bound as it was imported
                setattr(module, name, getattr(module.api, name))


def answer_writes(module: Any, scratch: Path, tell: Tell) -> None:
    hub = _Hub(scratch / "hub", tell)

    def get_session(original: Callable[[], Any]) -> Any:
        session = original()
        if "send" not in vars(session):
            wrap(session, "send", partial(hub.send, session))
        return session

    wrap(module, "get_session", get_session)


class _Hub:
    """Answers in the hub's place. `folder` has an empty file for each repository that the script believes it made."""

    def __init__(self, folder: Path, tell: Tell) -> None:
        self.folder, self.tell = folder, tell

    def send(self, session: Any, send: Callable[..., Any], request: Any, **options: Any) -> Any:
        path = urlsplit(str(request.url)).path
        if request.method not in ("GET", "HEAD") and _OF_THE_HUB.search(path) and not _READS_BY_POST.search(path):
            self.tell(HUB)
            return self._write(session, request, path)
        response = send(request, **options)
        if response.status_code in (401, 404) and (answer := self._as_if_empty(request, path)) is not None:
            response.close()
            return answer
        return response

    def _write(self, session: Any, request: Any, path: str) -> Any:
        endpoint = str(request.url).partition("/api/")[0]
        repo = _ABOUT_A_REPO.search(path)
        if path.endswith("/api/repos/create"):
            asked = _json_of(request)
            return self._create(
                session, request, f"{asked.get('type', 'model')}s", asked["organization"], asked["name"]
            )
        if repo and repo["topic"] == "duplicate":
            return self._create(session, request, repo["kind"], *_json_of(request)["repository"].split("/"))
        if repo and repo["kind"] == "buckets" and not repo["topic"]:
            return _response(request, 200, {"url": _url(endpoint, "buckets", repo["id"])})
        if _NEEDS_NO_ANSWER.search(path):
            if repo:  # the script may go on to read from its new branch
                self._remember(repo["kind"], repo["id"])
            return _response(request, 200, {})
        reason = "attnbench publishes nothing while it ranks a script, and cannot make up the hub's answer to this call"
        return _response(request, 403, {"error": reason}, {"X-Error-Message": reason})

    def _create(self, session: Any, request: Any, kind: str, owner: str | None, name: str) -> Any:
        endpoint = str(request.url).partition("/api/")[0]
        if owner is None:
            login = {key: value for key, value in request.headers.items() if key.lower() == "authorization"}
            user = session.get(f"{endpoint}/api/whoami-v2", headers=login)
            if user.status_code != 200:
                return user  # the hub would have refused to create it too
            owner = user.json()["name"]
        self._remember(kind, f"{owner}/{name}")
        return _response(request, 200, {"url": _url(endpoint, kind, f"{owner}/{name}")})

    def _as_if_empty(self, request: Any, path: str) -> Any:
        """Return what an empty repository would answer to a read, if the script believes that it made this one."""
        repo = _ABOUT_A_REPO.search(path) or _A_FILE.search(path)
        if not repo or not self._mark(repo["kind"] or "models", repo["id"]).exists():
            return None
        # After "tree" comes the revision, and then a folder if it is not the top one that is listed.
        if repo.re is _A_FILE or re.search("/tree/[^/]+/.", path):
            return _response(request, 404, {}, {"X-Error-Code": "EntryNotFound"})
        if repo["topic"] in (None, "revision"):
            return _response(request, 200, {"id": repo["id"], "sha": _NO_COMMIT, "siblings": []})
        return _response(request, 200, []) if repo["topic"] in ("tree", "paths-info") else None

    def _mark(self, kind: str, repo_id: str) -> Path:
        return self.folder / quote(f"{kind}/{repo_id}", safe="")

    def _remember(self, kind: str, repo_id: str) -> None:
        self.folder.mkdir(exist_ok=True)
        self._mark(kind, repo_id).touch()


def _url(endpoint: str, kind: str, repo_id: str) -> str:
    return f"{endpoint}/{repo_id}" if kind == "models" else f"{endpoint}/{kind}/{repo_id}"


def _json_of(request: Any) -> Any:
    return json.loads(request.body if hasattr(request, "body") else request.content)


def _response(request: Any, status: int, body: object, headers: dict[str, str] | None = None) -> Any:
    """Build a response of the request's own library. huggingface_hub has used requests, httpx and httpx2."""
    library = sys.modules[type(request).__module__.partition(".")[0]]
    if library.__name__ != "requests":
        return library.Response(status, json=body, headers=headers, request=request)
    response = library.Response()
    response.status_code, response.request, response.url = status, request, request.url
    response.headers.update(headers or {})
    response._content, response._content_consumed = json.dumps(body).encode(), True
    return response
