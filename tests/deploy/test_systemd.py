"""systemd accepts the unit, and its command serves with its variables."""

import re
import signal
import subprocess

from containers import DEPLOY
from support import PATIENCE
from support.hub import MODEL_ID, Hub
from support.process import BINARY

UNIT = (DEPLOY / "systemd" / "shardfleet.service").read_text()


def test_systemd_finds_no_fault(tmp_path):
    (unit := tmp_path / "shardfleet.service").write_text(UNIT.replace("/usr/local/bin/shardfleet", BINARY))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    assert "shardfleet.service" not in result.stderr


def test_the_units_command_serves_and_drains(services, tiny, tmp_path):
    settings = dict(
        re.findall(r"^(\w+)=(.*)", UNIT.replace("%C", f"{tmp_path}/c").replace("%S", f"{tmp_path}/s"), re.M)
    )
    environment = dict(pair.split("=") for pair in settings["Environment"].split())
    environment |= dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd" / "shardfleet.env").read_text(), re.M))
    with Hub(tiny) as hub:
        edits = {"MODEL_ID": MODEL_ID, "PORT": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        process = services.start(*settings["ExecStart"].split()[1:], env=environment | edits | {"HF_HUB_OFFLINE": None})
        assert process.ready().chat("Hi", max_tokens=4, ignore_eos=True).json()["usage"]["completion_tokens"] == 4
    assert list((tmp_path / "c" / "shardfleet").rglob("model.safetensors"))
    process.popen.send_signal(signal.SIGTERM)
    assert process.exit_status() == 0
