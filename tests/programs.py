"""Runs the project's scripts."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[1]


def run_here(script, *arguments):
    """In this process, which spares importing torch again. Returns the exit status or message, if any."""
    with patch.object(sys, "argv", [script, *map(str, arguments)]):
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as stop:
            return stop.code


def launch_two(script, *arguments):
    """Two processes on loopback. Without a GPU, accelerate's --multi_gpu launcher gives gloo processes."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    )
    launcher += " --main_process_ip 127.0.0.1"
    command = [
        "env",
        "GLOO_SOCKET_IFNAME=lo",
        "CUDA_VISIBLE_DEVICES=",
        sys.executable,
        *launcher.split(),
        ROOT / script,
    ]
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout
