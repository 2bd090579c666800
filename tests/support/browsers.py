"""Drives a real Jupyter server in headless Chromium."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from live_kernel import PATIENCE, wait_until
from playwright.sync_api import expect, sync_playwright

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
}


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


class Jupyter:
    """One server with JupyterLab and Notebook 7, whose settings are all in `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._token = secrets.token_hex(16)
        self._names = (f"notebook-{number}" for number in itertools.count())

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start_server(stack)
            playwright = stack.enter_context(sync_playwright())
            self._browser = playwright.chromium.launch(
                executable_path=find_chromium(), args=_OFFLINE
            )
            stack.callback(self._browser.close)
            expect.set_options(timeout=PATIENCE * 1000)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start_server(self, stack):
        home = self.folder / ".jupyter"
        for name, values in _SETTINGS.items():
            path = home / "lab/user-settings" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        env = {**os.environ, **dict.fromkeys(places, str(home)), "JUPYTER_TOKEN": self._token}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
        env.pop("NBDIST_WIDGETS", None)
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
        ]
        command = [sys.executable, "-m", "jupyterlab", *options]
        with open(home / "server.log", "w") as log:
            server = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        stack.callback(server.wait, PATIENCE)
        stack.callback(server.terminate)

        def address():
            assert server.poll() is None, (home / "server.log").read_text()
            with contextlib.suppress(OSError, ValueError):
                return json.loads((home / f"jpserver-{server.pid}.json").read_text())["url"]

        self.url = wait_until(address, "Jupyter's server")

    @contextlib.contextmanager
    def notebook(self, name=None, app="lab", **context):
        """A tab with a notebook, new unless the file exists. Its kernel ends with the block."""
        path = self.folder / f"{name or next(self._names)}.ipynb"
        if not path.exists():
            about = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            nbformat.write(nbformat.v4.new_notebook(metadata=about), path)
        context = {"viewport": {"width": 1200, "height": 1000}, **context}
        with self._browser.new_context(**context) as window:
            window.set_default_timeout(PATIENCE * 1000)
            place = f"doc/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
            notebook = Notebook(window.new_page(), path, self.url)
            notebook.page.goto(f"{self.url}{place}/{path.name}?token={self._token}")
            try:
                notebook.wait_until_idle()
                yield notebook
            finally:
                signed = {"Authorization": f"token {self._token}"}
                for session in window.request.get(f"{self.url}api/sessions", headers=signed).json():
                    if session["path"] == path.name:
                        url = f"{self.url}api/sessions/{session['id']}"
                        window.request.delete(url, headers=signed)


class Notebook:
    def __init__(self, page, path, url):
        self.page = page
        self.path = path
        self.errors = []  # that widgets' scripts raised; anywidget loads them as blobs
        self.foreign = []  # addresses that it asked for, other than the server's
        page.on("pageerror", lambda e: "blob:" in e.stack and self.errors.append(e.stack))
        own = (url, "blob:", "data:")
        page.on("request", lambda r: r.url.startswith(own) or self.foreign.append(r.url))

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def wait_until_idle(self):
        self.page.wait_for_function(
            """() => {
                const panel = window.jupyterapp?.shell.currentWidget;
                return panel?.context?.isReady
                    && panel.sessionContext.session?.kernel?.connectionStatus === 'connected'
            }"""
        )
        # Its answer comes after any running cell. The status that the page shows can be stale.
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        self.page.evaluate(
            f"{kernel}.requestExecute({{code: '', silent: true}}).done.then(() => 0)"
        )

    def begin(self, code):
        """Add a cell, start it, and give its locator."""
        index = self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const model = notebook.model.sharedModel;
                if (model.cells.length === 1 && !model.cells[0].getSource()) model.deleteCell(0);
                model.addCell({cell_type: 'code', source, metadata: {trusted: true}});
                return notebook.activeCellIndex = model.cells.length - 1;
            }""",
            code,
        )
        self.command("notebook:run-cell")
        cell = self.page.locator(f".jp-Cell[data-windowed-list-index='{index}']")
        cell.scroll_into_view_if_needed()
        return cell

    def finish(self, cell):
        """Wait for a cell's end, and give the locator of its outputs."""
        expect(cell.locator(".jp-InputPrompt")).to_contain_text(re.compile(r"\[\d+\]"))
        return cell.locator(".jp-OutputArea")

    def run(self, code):
        return self.finish(self.begin(code))

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, 4)
