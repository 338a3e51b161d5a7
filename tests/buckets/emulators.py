"""The two emulators, each as a function from a request to its answer."""

import io
import json
import os
import re
from datetime import UTC, datetime, timedelta
from http.client import HTTPMessage
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class FileRange:
    """Part of a large object. The system sends it from a file with no copy, which spares CPU."""

    def __init__(self, file, places):
        self.file, self.places = file, places

    def __len__(self):
        return len(self.places)

    def __getitem__(self, part):
        return FileRange(self.file, self.places[part])


class GcsEmulator:
    """gcp-storage-emulator, and what Google's JSON API has beyond it: generations and pages."""

    def __init__(self):
        from gcp_storage_emulator.storage import Storage

        self._storage = Storage(use_memory_fs=True)
        self._storage._write_config_to_file = lambda: None  # It would list all at each write.
        self._download = SimpleNamespace(
            get_file=self._content, get_file_obj=self._storage.get_file_obj
        )
        self._large = {}  # By bucket and name: the bytes that `put` was given, and their file.
        self._finished = {}  # By upload: its last answer, which a client may ask for again.

    def create(self, bucket):
        from gcp_storage_emulator.handlers.buckets import create_bucket

        create_bucket(bucket, self._storage)
        self._storage.buckets[bucket]["softDeletePolicy"] = {"retentionDurationSeconds": 0}

    def put(self, bucket, name, data):
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name, safe='')}"
        self.answer("POST", target, {"content-type": "application/octet-stream"}, data)
        if len(data) > 2**24 and hasattr(os, "memfd_create"):
            file = next((one for known, one in self._large.values() if known is data), None)
            if not file:
                file = os.fdopen(os.memfd_create("object"), "w+b")
                file.write(data)
                file.flush()
            self._large[bucket, name] = self._storage.get_file(bucket, name), file

    def _content(self, bucket, name):
        data, (known, file) = (
            self._storage.get_file(bucket, name),
            self._large.get((bucket, name), (None, None)),
        )
        return FileRange(file, range(len(data))) if data is known else memoryview(data)

    def delete(self, bucket, name):
        self._storage.delete_file(bucket, name)
        self._large.pop((bucket, name), None)

    def describe(self, bucket, name, fields):
        later = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        self._storage.objects[bucket][name].update(fields, updated=later)

    def objects(self, bucket):
        names = sorted(self._storage.objects.get(bucket, ()))
        return {name: self._storage.get_file(bucket, name) for name in names}

    def bucket_of(self, target):
        found = re.search(r"/b/([^/?]+)", target)
        return found and found[1]

    def needs_more_than_objects(self, method, target):
        return not re.search(r"/b/[^/?]+/o\b|^/batch/", target)

    def failure(self, status, message):
        error = {"code": status, "message": message, "errors": [{"message": message}]}
        return _json(status, {"error": error})

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        query, bucket = dict(parse_qsl(url.query)), self.bucket_of(target)
        in_path = re.search(r"/b/[^/]+/o/([^/]+)", url.path)
        name = unquote(in_path[1]) if in_path else query.get("name")
        stored = self._storage.objects.get(bucket, {}).get(name)
        if query.get("upload_id") in self._finished:
            return self._finished[query["upload_id"]]
        if refusal := self._unmet(method, query, stored):
            return refusal
        if stored and (end := re.fullmatch(r"bytes=-(\d+)", headers.get("range", ""))):
            headers = headers | {"range": f"bytes={max(int(stored['size']) - int(end[1]), 0)}-"}
        start = re.match(r"bytes=(\d+)", headers.get("range", ""))
        if stored and start and int(start[1]) >= int(stored["size"]):
            return self.failure(416, "The range starts past the object's end.")
        answer = self._routed(method, target, headers, body, query.get("uploadType") == "media")
        if "upload_id" in query and answer.status == 200:
            self._finished[query["upload_id"]] = answer
        if answer.status == 404:
            exists = bucket in self._storage.buckets
            return self.failure(404, f"No such object: {name}" if exists else "No such bucket.")
        if stored and query.get("alt") == "media":
            answer.headers["x-goog-generation"] = stored["generation"]
            answer.headers["x-goog-metageneration"] = stored["metageneration"]
            answer.headers["x-goog-stored-content-length"] = stored["size"]
        return answer._replace(status=204) if method == "DELETE" else answer

    def _unmet(self, method, query, stored):
        generation = stored["generation"] if stored else "0"
        if query.get("generation", generation) != generation:
            return self.failure(404, "No such generation.")
        if "upload_id" in query or (method != "POST" and not stored):
            return None
        if query.get("ifGenerationMatch", generation) != generation:
            return self.failure(412, "The precondition does not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            return Answer(304, {}) if method == "GET" else self.failure(412, "It has not changed.")
        return None

    def _routed(self, method, target, headers, body, is_raw):
        from gcp_storage_emulator import server
        from gcp_storage_emulator.handlers.objects import download

        message = HTTPMessage()
        for key, value in (headers | {"content-length": str(len(body))}).items():
            message[key] = value
        caller = SimpleNamespace(
            path=target,
            headers=message,
            rfile=io.BytesIO(body),
            server=SimpleNamespace(server_address=("127.0.0.1", 0)),
        )
        request, response = server.Request(caller, method), server.Response(caller)
        if is_raw:
            request._data = body  # It would parse JSON, and lose an empty body.
        path = request.path
        route, handlers = next(one for one in server.HANDLERS if re.fullmatch(one[0], path))
        request.set_match(re.fullmatch(route, path))
        if method == "GET" and re.search(r"/b/[^/]+/o$", path):
            return self._page(request.params["bucket_name"], request.query)
        is_download = method == "GET" and request.query.get("alt") == ["media"]
        if is_download and "object_id" in request.params:
            download(request, response, self._download)
        else:
            handlers[method](request, response, self._storage)
        content = response._content
        content = content.encode() if isinstance(content, str) else content
        return Answer(int(response.status), response._headers, content)

    def _page(self, bucket, query):
        if bucket not in self._storage.buckets:
            return Answer(404, {})
        query = {key: values[0] for key, values in query.items()}
        items, prefixes = self._storage.get_file_list(
            bucket, query.get("prefix"), query.get("delimiter"), query.get("matchGlob")
        )
        entries = sorted([(one["name"], one) for one in items] + [(one, None) for one in prefixes])
        first, stop = max(query.get("pageToken", ""), query.get("startOffset", "")), "\U0010ffff"
        entries = [one for one in entries if first <= one[0] < query.get("endOffset", stop)]
        most = min(int(query.get("maxResults", 1000)), 1000)
        page = {
            "kind": "storage#objects",
            "items": [item for _, item in entries[:most] if item],
            "prefixes": [name for name, item in entries[:most] if not item],
        }
        if query.get("includeTrailingDelimiter") == "true":
            stored = self._storage.objects.get(bucket, {})
            page["items"] += [stored[name] for name in page["prefixes"] if name in stored]
        page["nextPageToken"] = entries[most][0] if len(entries) > most else None
        return _json(200, {key: value for key, value in page.items() if value})


def _json(status, value):
    return Answer(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


class S3Emulator:
    """Moto."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._client = create_backend_app("s3").test_client()
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def create(self, bucket):
        self._backend.create_bucket(bucket, "us-east-1")

    def put(self, bucket, name, data):
        self._backend.put_object(bucket, name, data)

    def delete(self, bucket, name):
        self._backend.delete_object(bucket, name)

    def describe(self, bucket, name, fields):
        key = self._backend.get_object(bucket, name)
        key.set_metadata(fields)
        key.last_modified += timedelta(minutes=1)

    def objects(self, bucket):
        keys = self._backend.get_bucket(bucket).keys
        return {name: keys[name].value for name in sorted(keys)}

    def bucket_of(self, target):
        return urlsplit(target).path.split("/")[1]

    def needs_more_than_objects(self, method, target):
        url = urlsplit(target)
        is_bucket = "/" not in url.path.strip("/")
        return is_bucket and (method in ("PUT", "DELETE") or url.path == "/")

    def failure(self, status, message):
        code = {403: "AccessDenied", 429: "SlowDown", 503: "SlowDown"}.get(status, "InvalidRequest")
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return Answer(status, {"Content-Type": "application/xml"}, body.encode())

    def answer(self, method, target, headers, body):
        headers = {"authorization": "made up"} | headers
        answer = self._client.open(target, method=method, headers=headers, data=body)
        return Answer(answer.status_code, dict(answer.headers), answer.data)
