"""Holds back writes to S3 in `_make_api_call`, which every call of botocore and aiobotocore passes through.

That covers boto3, s3transfer, s3fs and smart_open. Calls and answers are the dicts that boto3 documents.
"""

import io
import uuid
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from attnbench.script.offline.shelf import Held, Shelf
from attnbench.script.offline.wrapping import S3, Tell, wrap

Fields = dict[str, Any]
_ANY_TAG = '"0"'


def change_botocore(module: Any, scratch: Path, tell: Tell) -> None:
    buckets = _Buckets(Shelf(scratch / "s3"), tell)

    def stream(content: bytes) -> Any:
        return import_module(f"{module.__package__}.response").StreamingBody(io.BytesIO(content), len(content))

    def call(original: Callable[..., Fields], client: Any, operation: str, asked: Fields) -> Fields:
        if client.meta.service_model.service_name != "s3":
            return original(client, operation, asked)
        answer = buckets.answer(client, operation, asked, stream)
        return answer or buckets.amend(operation, asked, original(client, operation, asked))

    wrap(module.BaseClient, "_make_api_call", call)


def change_aiobotocore(module: Any, scratch: Path, tell: Tell) -> None:
    buckets = _Buckets(Shelf(scratch / "s3"), tell)

    async def call(original: Callable[..., Any], client: Any, operation: str, asked: Fields) -> Any:
        if client.meta.service_model.service_name != "s3":
            return await original(client, operation, asked)
        answer = buckets.answer(client, operation, asked, _AsyncBody)
        return answer or buckets.amend(operation, asked, await original(client, operation, asked))

    wrap(module.AioBaseClient, "_make_api_call", call)


def avoid_native_transfers(module: Any, scratch: Path, tell: Tell) -> None:
    """On large GPU instances boto3 hands transfers to AWS's C library, which would send them past the client."""
    module._should_use_crt = lambda config: False


class _AsyncBody:
    def __init__(self, content: bytes) -> None:
        self._content = io.BytesIO(content)
        self.close = self._content.close

    async def read(self, amt: int | None = None) -> bytes:
        return self._content.read(amt)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


class _Buckets:
    def __init__(self, shelf: Shelf, tell: Tell) -> None:
        self.shelf, self.tell = shelf, tell

    def answer(self, client: Any, operation: str, asked: Fields, stream: Callable[[bytes], Any]) -> Fields | None:
        """Return the answer to a write, or to a read of something that was held back. Other calls are for S3."""
        method = client.meta.service_model.operation_model(operation).http["method"]
        if method not in ("GET", "HEAD") and operation != "SelectObjectContent":
            self.tell(S3)
            return self._write(operation, asked) | _status(204 if method == "DELETE" else 200)
        if operation not in ("HeadObject", "GetObject"):
            return None
        held = self.shelf.find(asked.get("Bucket", ""), asked.get("Key", ""))
        if held is None:
            return None
        if not held.exists:
            code = "404" if operation == "HeadObject" else "NoSuchKey"
            error = {"Error": {"Code": code, "Message": "Not Found"}} | _status(404)
            raise client.exceptions.from_code(code)(error, operation)
        span = held.span(asked.get("Range"))
        answer = _described(held) | {"ContentLength": len(span), "ContentType": "binary/octet-stream", "Metadata": {}}
        if "Range" in asked:
            answer["ContentRange"] = f"bytes {span.start}-{span.stop - 1}/{held.size}"
        if operation == "GetObject":
            answer["Body"] = stream(held.read(span))
        return answer | _status(206 if "Range" in asked else 200)

    def amend(self, operation: str, asked: Fields, answer: Fields) -> Fields:
        """Make a page of S3's listing agree with what was held back. New objects are added to the last page."""
        if operation not in ("ListObjects", "ListObjectsV2") or not self.shelf.folder.exists():
            return answer
        bucket = asked["Bucket"]
        objects = [entry for entry in answer.pop("Contents", ()) if not self.shelf.find(bucket, entry["Key"])]
        folders = {entry["Prefix"] for entry in answer.pop("CommonPrefixes", ())}
        if not answer.get("IsTruncated"):
            written, new_folders = self.shelf.listing(bucket, asked.get("Prefix", ""), asked.get("Delimiter", ""))
            objects += [_described(x) | {"Key": x.key, "Size": x.size, "StorageClass": "STANDARD"} for x in written]
            folders |= new_folders
        if objects:
            answer["Contents"] = sorted(objects, key=lambda entry: entry["Key"])
        if folders:
            answer["CommonPrefixes"] = [{"Prefix": folder} for folder in sorted(folders)]
        return answer | {"KeyCount": len(objects) + len(folders)}

    def _write(self, operation: str, asked: Fields) -> Fields:
        bucket, key = asked.get("Bucket", ""), asked.get("Key", "")
        match operation:
            case "PutObject":
                return {"ETag": _described(self.shelf.put(bucket, key, [_body(asked)]))["ETag"]}
            case "CopyObject":
                if source := self._source(asked):
                    self.shelf.put(bucket, key, [source.file])
                return {"CopyObjectResult": {"ETag": _ANY_TAG}}
            case "CreateMultipartUpload":
                return {"Bucket": bucket, "Key": key, "UploadId": uuid.uuid4().hex}
            case "UploadPart":
                self.shelf.add_part(asked["UploadId"], asked["PartNumber"], _body(asked))
                return {"ETag": _ANY_TAG}
            case "UploadPartCopy":
                if source := self._source(asked):
                    piece = source.read(source.span(asked.get("CopySourceRange")))
                    self.shelf.add_part(asked["UploadId"], asked["PartNumber"], piece)
                return {"CopyPartResult": {"ETag": _ANY_TAG}}
            case "CompleteMultipartUpload":
                # Parts that were copied from the real bucket are missing, and a short object would mislead.
                if len(self.shelf.parts(asked["UploadId"])) == len(asked["MultipartUpload"]["Parts"]):
                    self.shelf.join_parts(asked["UploadId"], bucket, key)
                return {"Bucket": bucket, "Key": key, "ETag": _ANY_TAG}
            case "DeleteObject":
                self.shelf.delete(bucket, key)
            case "DeleteObjects":
                for entry in asked["Delete"]["Objects"]:
                    self.shelf.delete(bucket, entry["Key"])
                return {"Deleted": [{"Key": entry["Key"]} for entry in asked["Delete"]["Objects"]]}
        return {}

    def _source(self, asked: Fields) -> Held | None:
        """Return the source of a copy if it was held back. One in the real bucket is not downloaded to be copied."""
        source = asked["CopySource"]
        if isinstance(source, str):
            bucket, _, key = unquote(source.partition("?versionId=")[0]).lstrip("/").partition("/")
        else:
            bucket, key = source["Bucket"], source["Key"]
        held = self.shelf.find(bucket, key)
        return held if held and held.exists else None


def _body(asked: Fields) -> Any:
    body = asked.get("Body", b"")
    return body if hasattr(body, "read") else body.encode() if isinstance(body, str) else bytes(body)


def _described(held: Held) -> Fields:
    return {"ETag": f'"{held.version:032x}"', "LastModified": held.modified}


def _status(code: int) -> Fields:
    return {"ResponseMetadata": {"HTTPStatusCode": code, "HTTPHeaders": {}, "RetryAttempts": 0}}
