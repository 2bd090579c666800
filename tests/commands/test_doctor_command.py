import json
import venv

from nbdist.cli import main


def doctor(capsys, *argv):
    status = main(["doctor", "--json", *argv])
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert all(finding["fix"] for finding in findings if finding["level"] != "ok")
    return status, {finding["check"]: finding for finding in findings}


def test_a_low_limit_is_a_warning_and_no_failure(capsys):
    status, found = doctor(
        capsys, "--device", "cpu", "--setup", "echo hi; ulimit -n 200; ulimit -Sn 99"
    )
    assert status == 0
    assert found["open files"]["level"] == "warning"
    assert "200" in found["open files"]["fact"]
    assert {"driver", "NCCL", "cores", "/dev/shm", "host name", "versions"} <= set(found)


def test_a_python_without_torch_is_a_problem(capsys, tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = str(tmp_path / "bin/python")
    status, found = doctor(capsys, "--python", python, "--env", "GLOO_SOCKET_IFNAME=nosuch0")
    assert status == 1
    assert "No module named 'torch'" in found["driver"]["fact"]
    assert "GLOO_SOCKET_IFNAME=nosuch0" in found["NCCL"]["fact"]


def test_a_python_that_does_not_run_is_named(capsys):
    assert main(["doctor", "--python", "/no/such/python"]) == 2
    assert main(["doctor", "--setup", "echo no module >&2; false"]) == 1
    said = capsys.readouterr().err
    assert "Cannot run /no/such/python" in said
    assert "no module" in said
