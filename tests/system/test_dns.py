"""Against a name server that never answers, in a network and a file system of the test's own."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import json, socket, subprocess, sys
from nbdist.system import dns

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
subprocess.run(["mount", "--bind", sys.argv[1], "/etc/resolv.conf"], check=True)
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
server.setblocking(False)

def queries():
    count = 0
    try:
        socket.getnameinfo(("192.0.2.1", 0), 0)
    except socket.gaierror:
        pass
    try:
        while server.recv(512):
            count += 1
    except BlockingIOError:
        return count

with dns.short_timeout("127.0.0.1"):
    by_address = queries()
with dns.short_timeout("node1"):
    by_name = queries()
print(json.dumps([by_address, by_name]))
"""


def test_only_a_lookup_that_nothing_depends_on_gets_other_settings(tmp_path):
    if os.geteuid():
        pytest.skip("a name server of our own needs root")
    settings = tmp_path / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    command = ["unshare", "--net", "--mount", sys.executable, "-c", SCRIPT, settings]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == [3, 1]
