"""One object on loopback, for Arrow's own clients of S3 and GCS.

The server is a process of its own, since the client of GCS makes some requests with the GIL held.
"""

import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Every version is written within one second. At read number `change_at`, `coming` replaces it.
STATE = {"data": None, "generation": 0, "reads": 0, "change_at": None, "minute": 0}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        changes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        STATE.update(changes, generation=STATE["generation"] + ("data" in changes))
        self.answer(200, json.dumps(STATE).encode())

    def do_HEAD(self):
        if STATE["data"] is None:
            return self.answer(404)
        time, tag = f"Thu, 01 Jan 2026 00:0{STATE['minute']}:00 GMT", f'"{STATE["generation"]}"'
        return self.answer(200, bytes.fromhex(STATE["data"]), ETag=tag, Last_Modified=time)

    def do_GET(self):
        if STATE["name"] not in self.path:  # A thread of an earlier test's reader.
            return self.answer(404)
        is_read = not self.path.startswith("/storage") or "alt=media" in self.path
        STATE["reads"] += is_read
        if is_read and STATE["reads"] == STATE["change_at"]:
            STATE.update(data=STATE["coming"], generation=STATE["generation"] + 1)
            if STATE["fails_then"]:
                return self.answer(400)  # The clients would retry a 503 themselves.
        generation, asked = STATE["generation"], re.search(r"generation=(\d+)", self.path)
        if STATE["data"] is None or (asked and int(asked[1]) != generation):
            return self.answer(404)
        data = bytes.fromhex(STATE["data"])
        if not is_read:
            time = f"2026-01-01T00:0{STATE['minute']}:00.{generation * STATE['has_fine_times']:06}Z"
            about = {"name": "rows", "size": len(data), "generation": generation, "updated": time}
            return self.answer(200, json.dumps(about).encode())
        start, last = re.findall(r"(\d+)-(\d*)", self.headers.get("Range", "0-"))[0]
        part = data[int(start) : int(last or len(data)) + 1]
        place = f"bytes {start}-{int(start) + len(part) - 1}/{len(data)}"
        return self.answer(206, part, Content_Range=place)


class Bucket:
    def __init__(self, port):
        self._address = f"127.0.0.1:{port}"

    def set(self, **changes):
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("POST", "/", json.dumps(changes))
            return json.load(connection.getresponse())

    def put(self, data):
        self.set(data=data.hex(), reads=0, change_at=None, minute=0)

    def system(self, kind):
        from pyarrow import fs

        where = {"endpoint_override": self._address, "scheme": "http"}
        if kind == "s3":
            return fs.S3FileSystem(access_key="made", secret_key="up", region="us-east-1", **where)
        return fs.GcsFileSystem(anonymous=True, project_id="made-up", **where)


@contextmanager
def serving():
    with subprocess.Popen([sys.executable, "-P", __file__], stdout=subprocess.PIPE) as process:
        try:
            yield Bucket(int(process.stdout.readline()))
        finally:
            process.kill()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
