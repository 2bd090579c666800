"""Drives a real Jupyter kernel, and keeps its outputs the way a front end would."""

import os
import random
import re
import socket
import sys
import time
from dataclasses import dataclass, field

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

PATIENCE = 120


def wait_until(condition, what="the condition", seconds=PATIENCE):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Cell:
    id: str
    status: str = ""  # of the reply, once there is one
    messages: list = field(default_factory=list)  # all that came on iopub
    outputs: list = field(default_factory=list)  # what a notebook would save
    payload: list = field(default_factory=list)
    idle: bool = False
    _clear_waits: bool = False

    def take(self, message, own):
        kind, content = message["msg_type"], message["content"]
        self.messages += [message] * own
        if kind == "status":
            self.idle = content["execution_state"] == "idle"
        elif kind == "clear_output":
            self._clear_waits = content["wait"]
            self.outputs = self.outputs if content["wait"] else []
        elif kind == "update_display_data":
            for output in self.outputs:
                if output.get("transient") == content["transient"]:
                    output["data"] = content["data"]
        elif kind in ("stream", "display_data", "execute_result", "error"):
            if self._clear_waits:
                self.outputs, self._clear_waits = [], False
            last = self.outputs[-1] if self.outputs else {}
            if kind == "stream" and last.get("name") == content["name"]:
                last["text"] += content["text"]  # the kernel's timer cuts anywhere
            else:
                self.outputs.append({"output_type": kind, **content})

    def stream(self, name):
        return "".join(each["text"] for each in self.outputs if each.get("name") == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def error(self):
        lines = [line for each in self.outputs for line in each.get("traceback", [])]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(lines))

    @property
    def text(self):
        """All that the cell shows, as plain text."""
        parts = [o.get("text") or o.get("data", {}).get("text/plain", "") for o in self.outputs]
        return "".join(f"{part.removesuffix(chr(10))}\n" for part in parts if part) + self.error


def _ports():
    """Free ones, below the range that the system hands out."""
    for port in random.SystemRandom().sample(range(10_000, 29_000), 100):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


class Kernel:
    def __init__(self, cwd=None, env=None, module=None):
        self.manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        # Jupyter would pick ports that any outgoing connection may take before the kernel binds.
        self.manager.cache_ports = False
        for channel, port in zip(
            ("shell", "iopub", "stdin", "hb", "control"), _ports(), strict=False
        ):
            setattr(self.manager, f"{channel}_port", port)
        if module:
            self.manager.kernel_spec.argv = [
                sys.executable,
                "-m",
                module,
                "-f",
                "{connection_file}",
            ]
        self.manager.start_kernel(cwd=cwd and str(cwd), env={**os.environ, **(env or {})})
        self._cells = []
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def begin(self, code, **request):
        self._cells.append(Cell(self.client.execute(code, stop_on_error=False, **request)))
        return self._cells[-1]

    def follow(self, cell, until):
        """Take in the cell's messages until `until(cell)` holds. The cell must not end before."""
        while not until(cell):
            assert not cell.idle, f"the cell ended first:\n{cell.text}"
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            # Late updates too: a background cell's output goes on changing.
            for each in self._cells[-20:]:
                own = message["parent_header"].get("msg_id") == each.id
                if own or message["msg_type"] == "update_display_data":
                    each.take(message, own)
        return cell

    def finish(self, cell):
        self.follow(cell, lambda _: cell.idle)
        while not cell.status:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == cell.id:
                cell.status = reply["content"]["status"]
                cell.payload = reply["content"].get("payload", [])
        return cell

    def run(self, code):
        """Run a cell that must succeed."""
        cell = self.finish(self.begin(code))
        assert cell.status == "ok", cell.text
        return cell

    def fail(self, code):
        """Run a cell that must fail."""
        cell = self.finish(self.begin(code))
        assert cell.status == "error", cell.text
        return cell

    def answer(self, text):
        """Wait for a prompt, answer it unless `text` is None, and give the prompt."""
        prompt = self.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"]
        if text is not None:
            self.client.input(text)
        return prompt

    def interrupt(self):
        self.manager.interrupt_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())
