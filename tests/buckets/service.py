"""Emulated buckets, and the settings that keep every client on loopback."""

import itertools
import json
import math
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import psutil
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.buckets.proxy import TENSORFLOWS_HOSTS

KEY, SECRET = "MADEUPKEY", "made/up+secret"


class LoggedRequest(NamedTuple):
    line: str  # "METHOD TARGET RANGE", with the target unquoted.
    status: int
    size: int  # Of the answer's body.


class Bucket:
    """A new bucket, whose account has rights to objects only. These methods pass by the proxy."""

    def __init__(self, service, name):
        self.service, self.name, self.kind = service, name, service.kind
        self._call("create")

    def _call(self, method, *arguments):
        return self.service.call(method, self.name, *arguments)

    def uri(self, path=""):
        """One of S3 has credentials and options in it. One of GCS needs `service.variables`."""
        if self.kind == "gs":
            return f"gs://{self.name}/{path}"
        options = f"endpoint_override={self.service.address}&scheme=http&region=us-east-1"
        return f"s3://{KEY}:{quote(SECRET, safe='')}@{self.name}/{path}?{options}"

    def shown(self, path=""):
        return f"{self.kind}://{self.name}/{path}"

    def system(self, **settings):
        from pyarrow import fs

        settings |= {"endpoint_override": self.service.address, "scheme": "http"}
        if self.kind == "gs":
            return fs.GcsFileSystem(anonymous=True, project_id="made-up", **settings)
        return fs.S3FileSystem(access_key=KEY, secret_key=SECRET, region="us-east-1", **settings)

    def put(self, objects):
        """Takes {name: bytes or text}. None deletes."""
        self._call("put", {k: v.encode() if isinstance(v, str) else v for k, v in objects.items()})

    def upload(self, folder, prefix=""):
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        self.put({f"{prefix}{file.relative_to(folder)}": file.read_bytes() for file in files})

    def objects(self, prefix=""):
        """Returns {the rest of its name: bytes}, without the markers of folders."""
        found = self._call("objects").items()
        return {
            k.removeprefix(prefix): v for k, v in found if k.startswith(prefix) and k[-1] != "/"
        }

    def describe(self, name, **fields):
        """Edits an object's metadata, a minute from now."""
        self._call("describe", name, fields)

    def most_at_once(self, where):
        """Returns how many of the requests that match have overlapped, since the last call."""
        return self._call("most_at_once", where)

    def delay(self, seconds):
        self._call("delay", seconds)

    def fail(self, how, where="", *, after=0, times=math.inf):
        """Spoils the requests whose line matches `where`, once `after` of them have passed.

        `how` is a status; "drop" or "hang", before the emulator is asked; "lose", for its answer;
        "cut", for half of that; or {name: bytes or None} to put first.
        """
        self._call("add_fault", {"how": how, "where": where, "after": after, "times": times})

    def mend(self):
        self._call("mend")

    def requests(self):
        """Returns those since the last call."""
        return [LoggedRequest(*one) for one in self._call("take_log")]


class BucketService:
    def __init__(self, kind, process, folder):
        self.kind, self._process, self._folder = kind, process, folder
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self.address = f"127.0.0.1:{pickle.load(process.stdout)}"
        self.variables = self._variables_of_gcs() if kind == "gs" else {}

    def call(self, method, *arguments):
        with self._lock:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)

    def cpu_seconds(self):
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def bucket(self):
        return Bucket(self, f"bucket-{next(self._numbers)}")

    def strays(self):
        """Returns the requests that were meant for another host, or for no bucket."""
        return [line for line, *_ in self.call("take_log", None)]

    def _variables_of_gcs(self):
        url, account = f"http://{self.address}", self._folder / "account.json"
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        about = {"type": "service_account", "project_id": "made-up", "token_uri": f"{url}/token"}
        about |= {"client_email": "tests@made-up.invalid", "private_key_id": "0"}
        account.write_text(json.dumps(about | {"private_key": key.decode()}))
        return {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,  # Arrow's.
            "STORAGE_EMULATOR_HOST": url,  # That of gcsfs and google-cloud-storage.
            "TENSORSTORE_GCS_HTTP_URL": url,
            "GOOGLE_APPLICATION_CREDENTIALS": str(account),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",  # TensorFlow's and TensorStore's.
            "CURL_CA_BUNDLE": str(self._folder / "authority.pem"),
            # A client that looked for any other host would end at the proxy too.
            **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST"), self.address),
            **dict.fromkeys(("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"), url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1,::1,[::1]"),
        }


@contextmanager
def serving(kind):
    """Runs the emulator of "gs" or "s3"."""
    with tempfile.TemporaryDirectory(prefix="buckets-") as name:
        folder, authority = Path(name), trustme.CA()
        authority.cert_pem.write_to_path(folder / "authority.pem")
        certificate = authority.issue_cert(*TENSORFLOWS_HOSTS).private_key_and_cert_chain_pem
        certificate.write_to_path(folder / "server.pem")
        command = [sys.executable, "-m", "tests.buckets.proxy", kind, folder / "server.pem"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
            try:
                yield BucketService(kind, process, folder)
            finally:
                process.kill()
