"""An emulator on loopback, behind a proxy that delays, refuses, drops and counts requests.

It is a process of its own, so that it answers a client that holds the GIL. Its parent calls the
methods of `Proxy` through a pipe, and it ends when that closes.
"""

import logging
import os
import pickle
import re
import ssl
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

from tests.buckets.emulators import Answer, FileRange, GcsEmulator, S3Emulator

TOKEN = b'{"access_token": "made-up", "token_type": "Bearer", "expires_in": 86400}'
TENSORFLOWS_HOSTS = ("www.googleapis.com", "storage.googleapis.com")  # For metadata, and contents.


class Proxy(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, kind, certificate):
        super().__init__(("127.0.0.1", 0), Connection)
        self.emulator = {"gs": GcsEmulator, "s3": S3Emulator}[kind]()
        self.lock = threading.Lock()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate)
        self._latency, self._faults, self._log = {}, defaultdict(list), defaultdict(list)
        self._waits = defaultdict(list)

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):  # A client may hang up.
            super().handle_error(*_)

    def create(self, bucket):
        self.emulator.create(bucket)

    def put(self, bucket, objects):
        for name, data in objects.items():
            if data is None:
                self.emulator.delete(bucket, name)
            else:
                self.emulator.put(bucket, name, data)

    def objects(self, bucket):
        return self.emulator.objects(bucket)

    def describe(self, bucket, name, fields):
        self.emulator.describe(bucket, name, fields)

    def most_at_once(self, bucket, where):
        times = [one for line, one in self._waits.pop(bucket, []) if re.search(where, line)]
        changes = sorted(
            (time, change) for one in times for time, change in zip(one, (1, -1), strict=True)
        )
        return max(accumulate(change for _, change in changes), default=0)

    def delay(self, bucket, seconds):
        self._latency[bucket] = seconds

    def add_fault(self, bucket, fault):
        self._faults[bucket].append(fault)

    def mend(self, bucket):
        self._faults[bucket].clear()

    def take_log(self, bucket):
        return self._log.pop(bucket, [])

    def note_stray(self, line):
        self._log[None].append((line, 0, 0))

    def handle(self, method, target, headers, body):
        """Returns the answer, and any fault that the connection is to show."""
        bucket = self.emulator.bucket_of(target)
        line = f"{method} {unquote(target)} {headers.get('range', '')}".strip()
        arrived = time.monotonic()
        time.sleep(self._latency.get(bucket, 0))
        with self.lock:
            self._waits[bucket].append((line, (arrived, time.monotonic())))
            fault = self._fault_for(bucket, line)
            if isinstance(fault, dict):
                self.put(bucket, fault)
            if self.emulator.needs_more_than_objects(method, target):
                answer = self.emulator.failure(403, "The account has rights to objects only.")
            elif isinstance(fault, int):
                answer = self.emulator.failure(fault, f"The proxy answers {fault}.")
            elif fault in ("drop", "hang"):
                answer = Answer(0, {})
            else:
                answer = self.emulator.answer(method, target, headers, body)
            self._log[bucket].append((line, answer.status, len(answer.body)))
        return answer, fault

    def _fault_for(self, bucket, line):
        for fault in self._faults[bucket]:
            if re.search(fault["where"], line):
                fault["after"] -= 1
                if -fault["times"] <= fault["after"] < 0:
                    return fault["how"]
        return None


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        """TensorFlow takes no endpoint, but it takes a proxy. Its tunnel ends here."""
        if self.path.removesuffix(":443") not in TENSORFLOWS_HOSTS:
            return self._refuse_stray()
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def _refuse_stray(self):
        self.server.note_stray(self.requestline)
        self._send(Answer(403, {}))

    def _serve(self):
        body = self._body()
        if self.path == "/token":
            return self._send(Answer(200, {"Content-Type": "application/json"}, TOKEN))
        if not self.path.startswith("/") or self.path.startswith("/computeMetadata"):
            return self._refuse_stray()
        headers = {key.lower(): value for key, value in self.headers.items()}
        headers.pop("transfer-encoding", None)
        target = self.path
        if headers.get("host") == TENSORFLOWS_HOSTS[1]:  # A download, in the form of the XML API.
            _, bucket, name = target.split("/", 2)
            target = f"/storage/v1/b/{bucket}/o/{name}?alt=media"
        answer, fault = self.server.handle(self.command, target, headers, body)
        if "Location" in answer.headers and isinstance(self.request, ssl.SSLSocket):
            answer.headers["Location"] = answer.headers["Location"].replace("http:", "https:", 1)
        if fault == "hang":
            self.rfile.read(1)  # Until the client gives up, or is killed.
        self.close_connection |= fault in ("drop", "hang", "lose", "cut")
        if fault not in ("drop", "hang", "lose"):
            self._send(answer, len(answer.body) // 2 if fault == "cut" else None)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            size = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(size)) < size:
                raise ConnectionError("The client hung up.")
            return body
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _send(self, answer, stop=None):
        self.send_response_only(answer.status)
        headers = {key.title(): value for key, value in answer.headers.items()}
        if self.command != "HEAD" or "Content-Length" not in headers:
            headers["Content-Length"] = len(answer.body)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if not isinstance(body := answer.body[:stop], FileRange):
            self.wfile.write(body)
            return
        while at := body.places[:1]:
            if isinstance(self.request, ssl.SSLSocket):
                sent = self.wfile.write(os.pread(body.file.fileno(), min(len(body), 2**20), at[0]))
            else:
                sent = os.sendfile(self.request.fileno(), body.file.fileno(), at[0], len(body))
            body = body[sent:]


def main(kind, certificate):
    logging.disable()
    proxy, pipe = Proxy(kind, Path(certificate)), sys.stdout.buffer
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    result = proxy.server_port
    with suppress(EOFError):
        while True:
            pickle.dump(result, pipe)
            pipe.flush()
            name, arguments = pickle.load(sys.stdin.buffer)
            with proxy.lock:
                result = getattr(proxy, name)(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
