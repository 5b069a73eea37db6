"""Holds back writes to Google Cloud Storage, by answering the requests of its JSON API.

google-cloud-storage, and smart_open through it, send those with requests. gcsfs sends them in one method of its own.
"""

import base64
import hashlib
import io
import json
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from attnbench.script.offline.shelf import Held, Shelf
from attnbench.script.offline.wrapping import GCS, Tell, wrap

_BATCH = "/batch/storage/v1"
_ADDRESS = re.compile(
    r"(?P<upload>/upload)?/storage/v1/b(/(?P<bucket>[^/]+)(?P<objects>/o(/(?P<key>[^/]+))?)?(?P<rest>/.*)?)?/?$"
)
_COPY = re.compile(r"/(?P<verb>copyTo|rewriteTo|moveTo)(/b/(?P<bucket>[^/]+))?/o/(?P<key>[^/]+)")


class _Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    content: bytes = b""


def change_google_client(module: Any, scratch: Path, tell: Tell) -> None:
    buckets = _Buckets(Shelf(scratch / "gcs"), tell)

    def send(original: Callable[..., Any], adapter: Any, request: Any, *arguments: Any, **named: Any) -> Any:
        reply = buckets.answer(request.method, request.url, request.headers, request.body)
        if reply is None:
            response = original(adapter, request, *arguments, **named)
            if response.status_code == 200 and buckets.is_listing(request.url):
                response._content = buckets.amend(request.url, response.content)
            return response
        raw = import_module("urllib3").HTTPResponse(
            io.BytesIO(reply.content), reply.headers, reply.status, preload_content=False
        )
        return adapter.build_response(request, raw)

    # The script can give the client any session, so this goes below them all.
    wrap(import_module("requests.adapters").HTTPAdapter, "send", send)


def avoid_xml_uploads(module: Any, scratch: Path, tell: Tell) -> None:
    """Turn the one upload that uses the XML API, whose addresses look like any other server's, into a plain one."""

    def upload(original: Callable[..., None], filename: str, blob: Any, *arguments: Any, **named: Any) -> None:
        blob.upload_from_filename(filename)

    wrap(module, "upload_chunks_concurrently", upload)


def change_gcsfs(gcsfs: Any, scratch: Path, tell: Tell) -> None:
    buckets = _Buckets(Shelf(scratch / "gcs"), tell)

    async def request(original: Callable[..., Any], fs: Any, method: str, path: str, *parts: str, **named: Any) -> Any:
        url = fs._format_path(path, parts)
        query = {key: value for key, value in named.items() if isinstance(value, str) and key != "data"}
        url += ("&" if "?" in url else "?") + urlencode(query)
        body = named.get("data") if named.get("json") is None else json.dumps(named["json"])
        reply = buckets.answer(method, url, named.get("headers") or {}, body)
        if reply is None:
            status, headers, info, content = await original(fs, method, path, *parts, **named)
            return status, headers, info, buckets.amend(url, content) if buckets.is_listing(url) else content
        if reply.status == 404:
            raise FileNotFoundError("/".join(parts) or path)
        return reply.status, reply.headers, None, reply.content

    async def get_file(original: Callable[..., Any], fs: Any, rpath: str, lpath: str, *more: Any, **named: Any) -> None:
        held = buckets.shelf.find(*fs.split_path(rpath)[:2])
        if held is None:
            await original(fs, rpath, lpath, *more, **named)
        else:
            Path(lpath).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(held.file, lpath)

    plain = gcsfs.core.GCSFileSystem
    wrap(plain, "_request", request)
    wrap(plain, "_get_file", get_file)  # it streams past `_request`
    gcsfs.GCSFileSystem = plain  # its subclass writes to some kinds of bucket over gRPC


class _Buckets:
    def __init__(self, shelf: Shelf, tell: Tell) -> None:
        self.shelf, self.tell = shelf, tell

    def answer(self, method: str, url: str, headers: Mapping[str, Any], body: Any) -> _Reply | None:
        """Return the reply to a write, or to a read of something that was held back. Other requests are sent."""
        path = urlsplit(url).path
        if path.endswith(_BATCH):
            return self._batch(_bytes(body).decode())
        address = _ADDRESS.search(path)
        if not address:
            return None
        bucket, key = unquote(address["bucket"] or ""), unquote(address["key"] or "")
        headers = {name.lower(): x.decode() if isinstance(x, bytes) else x for name, x in headers.items()}
        if method.upper() in ("GET", "HEAD"):
            held = self.shelf.find(bucket, key) if key and not address["rest"] else None
            return _read(held, _query(url), headers) if held else None
        self.tell(GCS)
        if method.upper() == "DELETE":
            if key and not address["rest"]:
                self.shelf.delete(bucket, key)
            return _Reply(204, {})
        if address["upload"]:
            return self._upload(bucket, url, headers, _bytes(body))
        if copy := _COPY.fullmatch(address["rest"] or ""):
            return self._copy(bucket, key, copy)
        sent = json.loads(_bytes(body) or "{}")
        if address["rest"] == "/compose":
            sources = [self.shelf.find(bucket, source["name"]) for source in sent["sourceObjects"]]
            files = [source.file for source in sources if source and source.exists]
            if len(files) == len(sources):
                return _json(_described(self.shelf.put(bucket, key, files)))
        return _json({"name": key or bucket} | sent)  # such as a new bucket, or new settings

    def is_listing(self, url: str) -> bool:
        address = _ADDRESS.search(urlsplit(url).path)
        return bool(address and address["objects"] and not address["key"] and self.shelf.folder.exists())

    def amend(self, url: str, content: bytes) -> bytes:
        """Make a page of the bucket's listing agree with what was held back. New objects are added to the last page."""
        address, page, query = _ADDRESS.search(urlsplit(url).path), json.loads(content), _query(url)
        assert address
        bucket = unquote(address["bucket"])
        page["items"] = [item for item in page.get("items", ()) if not self.shelf.find(bucket, item["name"])]
        if not page.get("nextPageToken"):
            written, folders = self.shelf.listing(bucket, query.get("prefix", ""), query.get("delimiter", ""))
            # gcsfs lists a large folder as several ranges of names at once.
            start, end = query.get("startOffset", ""), query.get("endOffset")
            page["items"] += [_described(x) for x in written if start <= x.key and (not end or x.key < end)]
            page["items"].sort(key=lambda item: item["name"])
            page["prefixes"] = sorted(folders.union(page.get("prefixes", ())))
        return json.dumps(page).encode()

    def _upload(self, bucket: str, url: str, headers: Mapping[str, str], body: bytes) -> _Reply:
        query = _query(url)
        if "upload_id" in query:
            return self._next_chunk(bucket, query, headers.get("content-range", f"bytes */{len(body)}"), body)
        if query.get("uploadType") == "resumable":
            name = query.get("name") or json.loads(body)["name"]
            session = urlencode({"upload_id": uuid.uuid4().hex, "name": name})
            return _Reply(200, {"Location": f"{url.partition('?')[0]}?{session}"})
        if query.get("uploadType") == "multipart":
            metadata, body = _two_parts(body)
            query |= json.loads(metadata)
        return _uploaded(self.shelf.put(bucket, query["name"], [body]))

    def _next_chunk(self, bucket: str, query: dict[str, str], content_range: str, body: bytes) -> _Reply:
        """Take a chunk of a resumable upload. Its range is like "bytes 0-9/*", with the total once that is known."""
        span, total = content_range.removeprefix("bytes ").split("/")
        start = 0 if span == "*" else int(span.partition("-")[0])
        if body:
            self.shelf.add_part(query["upload_id"], start, body)
        if total == "*" or (span != "*" and start + len(body) < int(total)):
            return _Reply(308, {"Range": f"bytes=0-{start + len(body) - 1}"})
        return _uploaded(self.shelf.join_parts(query["upload_id"], bucket, query["name"]))

    def _copy(self, bucket: str, key: str, copy: re.Match[str]) -> _Reply:
        """Copy what was held back. An object of the real bucket is not downloaded to be copied."""
        new_bucket, new_key = unquote(copy["bucket"] or bucket), unquote(copy["key"])
        made = {"bucket": new_bucket, "name": new_key, "size": "0"}
        if (source := self.shelf.find(bucket, key)) and source.exists:
            made = _described(self.shelf.put(new_bucket, new_key, [source.file]))
        if copy["verb"] == "moveTo":
            self.shelf.delete(bucket, key)
        progress = {"done": True, "resource": made, "objectSize": made["size"], "totalBytesRewritten": made["size"]}
        return _json(progress if copy["verb"] == "rewriteTo" else made)

    def _batch(self, body: str) -> _Reply | None:
        calls = re.findall(r"^(GET|POST|PUT|PATCH|DELETE) (\S+) HTTP/1\.1", body, re.MULTILINE)
        if all(method == "GET" for method, _ in calls):
            return None
        parts = []
        for method, target in calls:
            reply = self.answer(method, target, {}, None) or _json({})
            head = f"HTTP/1.1 {reply.status} OK\nContent-Type: application/json"
            parts.append(f"--held-back\nContent-Type: application/http\n\n{head}\n\n{reply.content.decode()}\n")
        content = "".join(parts) + "--held-back--\n"
        return _Reply(200, {"Content-Type": "multipart/mixed; boundary=held-back"}, content.encode())


def _read(held: Held, query: Mapping[str, str], headers: Mapping[str, str]) -> _Reply:
    if not held.exists:
        return _json({"error": {"code": 404, "message": f"No such object: {held.bucket}/{held.key}"}}, 404)
    if query.get("alt") != "media":
        return _json(_described(held))
    span = held.span(headers.get("range"))
    sizes = {"Content-Length": str(len(span)), "Content-Range": f"bytes {span.start}-{span.stop - 1}/{held.size}"}
    return _Reply(206 if "range" in headers else 200, sizes, held.read(span))


def _described(held: Held) -> dict[str, str]:
    time = held.modified.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    names = {"kind": "storage#object", "bucket": held.bucket, "name": held.key}
    return names | {"size": str(held.size), "generation": str(held.version), "timeCreated": time, "updated": time}


def _uploaded(held: Held) -> _Reply:
    """Describe a new object with its checksums, which the clients compare with their own."""
    sums = {"md5Hash": hashlib.md5(usedforsecurity=False), "crc32c": import_module("google_crc32c").Checksum()}
    with held.file.open("rb") as file:
        while block := file.read(1 << 20):
            for checksum in sums.values():
                checksum.update(block)
    return _json(_described(held) | {name: base64.b64encode(x.digest()).decode() for name, x in sums.items()})


def _two_parts(body: bytes) -> tuple[bytes, bytes]:
    """Split a multipart upload into its metadata and its content. gcsfs ends lines with LF, and Google with CRLF."""
    first_line = body[: body.index(b"\n") + 1]
    newline = b"\r\n" if first_line.endswith(b"\r\n") else b"\n"
    metadata, content, _ = body.split(newline + first_line.rstrip())
    return metadata.partition(newline * 2)[2], content.partition(newline * 2)[2]


def _bytes(body: Any) -> bytes:
    if hasattr(body, "getvalue"):
        body = body.getvalue()
    elif hasattr(body, "read"):
        body = body.read()
    return body.encode() if isinstance(body, str) else bytes(body or b"")


def _query(url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(url).query))


def _json(content: object, status: int = 200) -> _Reply:
    return _Reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())
