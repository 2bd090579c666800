"""A real sshd on each node of the test bed, and an ssh that is configured for them."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from live_kernel import wait_until

PORT = 2222
HOSTS = ("node1", "node2", "node3")


class SshHosts:
    def __init__(self, slurm, folder):
        self._slurm, self._folder, self._servers = slurm, folder, {}
        for key in ("host", "user", "stranger"):
            slurm.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known").write_text(f"testbed {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"Host second\n HostName node2\n"
            f"Host wrong-key\n HostName node1\n IdentityFile {folder}/stranger\n"
            f"Host unknown-key\n HostName node1\n HostKeyAlias never-seen\n"
            f"Host no-sshd\n HostName node1\n Port {PORT + 1}\n"
            f"Host * !wrong-key\n IdentityFile {folder}/user\n"
            f"Host *\n Port {PORT}\n HostKeyAlias testbed\n UserKnownHostsFile {folder}/known\n"
            " IdentitiesOnly yes\n"
        )
        # ssh finds its config by the password file, not by $HOME.
        wrapper = folder / "bin" / "ssh"
        wrapper.parent.mkdir()
        real = shlex.join([shutil.which("ssh"), "-F", str(folder / "config")])
        wrapper.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{wrapper.parent}:{os.environ['PATH']}"
        Path("/run/sshd").mkdir(exist_ok=True)

    def serve(self, host):
        if host in self._servers and self._servers[host].poll() is None:
            return
        settings = {
            "ListenAddress": f"{self._slurm.address(host)}:{PORT}",
            "HostKey": self._folder / "host",
            "AuthorizedKeysFile": self._folder / "user.pub",
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "yes",  # so that a prompt would be possible
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        command = self._slurm.on(host, "/usr/sbin/sshd", "-D", "-f", os.devnull, *options)
        self._servers[host] = subprocess.Popen(command)

        def listens():
            with contextlib.suppress(OSError), socket.create_connection((host, PORT), 1):
                return True

        wait_until(listens, f"sshd on {host}")

    def stop(self, *hosts):
        for host in hosts or list(self._servers):
            server = self._servers.pop(host)
            server.terminate()
            server.wait()


@pytest.fixture(scope="module")
def ssh_hosts(slurm, tmp_path_factory):
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs OpenSSH's sshd")
    hosts = SshHosts(slurm, tmp_path_factory.mktemp("ssh"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", hosts.path)
            for host in HOSTS:
                hosts.serve(host)
            yield hosts
    finally:
        hosts.stop()
