"""Stands in for `gcloud compute tpus tpu-vm`. The hosts are folders of $STAND_IN_CLOUD.

It takes only those flags of gcloud's reference pages that the launcher may use. As with the real
one, the hosts run at the same time, get none of our signals, and run a command again if their
connection is lost. A file named `drop` in a host's folder loses it. One named `no-key` in the
cloud's folder stands for an ssh-agent without gcloud's key, which only scp to a pod checks.
"""

import argparse
import json
import os
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLOUD = Path(os.environ["STAND_IN_CLOUD"])


def parse():
    assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb")
    ssh, scp, describe = (verbs.add_parser(verb) for verb in ("ssh", "scp", "describe"))
    for verb in (ssh, scp, describe):
        verb.add_argument("paths", nargs="+" if verb is scp else 1)
        verb.add_argument("--zone")
        verb.add_argument("--project")
    for verb in (ssh, scp):
        verb.add_argument("--worker", choices=["all"], required=True)
        verb.add_argument("--internal-ip", action="store_true")
    ssh.add_argument("--command")
    scp.add_argument("--recurse", action="store_true")
    describe.add_argument("--format", choices=["json"], required=True)
    return parser.parse_args(sys.argv[4:])


def ssh(index, command):
    home = CLOUD / f"host{index}"
    remote = subprocess.Popen(
        ["sh", "-c", command],
        cwd=home,
        env=os.environ | {"TPU_WORKER_ID": str(index)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    streams = {remote.stdout.fileno(): 1, remote.stderr.fileno(): 2}
    while streams:
        if (home / "drop").exists():
            (home / "drop").unlink()
            remote.stdout.close()
            remote.stderr.close()
            return ssh(index, command)
        for stream in select.select(streams, [], [], 0.05)[0]:
            if data := os.read(stream, 65536):
                os.write(streams[stream], data)
            else:
                del streams[stream]
    return remote.wait()


def scp(index, call):
    *sources, target = call.paths
    copy = ["cp", *["-R"] * call.recurse, *sources, target.partition(":")[2]]
    return subprocess.run(copy, cwd=CLOUD / f"host{index}").returncode


def main():
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    call, node = parse(), (CLOUD / "node.json").read_text()
    if call.zone != "us-east5-a":
        return 7
    if call.verb == "describe":
        return print(node)
    hosts = range(len(list(CLOUD.glob("host[0-9]"))))
    if call.verb == "scp" and len(hosts) > 1 and (CLOUD / "no-key").exists():
        return "ERROR: The agent lacks the key."
    with ThreadPoolExecutor(len(hosts)) as pool:
        act = (lambda n: ssh(n, call.command)) if call.verb == "ssh" else (lambda n: scp(n, call))
        return next(filter(None, list(pool.map(act, hosts))), 0)


if __name__ == "__main__":
    sys.exit(main())
