"""A program that runs on a node."""

from __future__ import annotations

import shlex
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


class Process:
    """A program on a node. Its output goes to files, so it never waits for a reader. It ends with the fabric."""

    def __init__(
        self, node: str, args: list[str], child: subprocess.Popen[bytes], files: Path, check_fabric: Callable[[], None]
    ) -> None:
        self.node = node
        self.args = args
        self._child = child
        self._files = files
        self._check_fabric = check_fabric

    def __str__(self) -> str:
        return f"{self.node}: {shlex.join(self.args)}"

    @property
    def stdout(self) -> str:
        """What it has written so far. A C program holds its output back until it ends, unless under `stdbuf -oL`."""
        return read_text(self._files / "stdout")

    @property
    def stderr(self) -> str:
        """What it has written to stderr so far."""
        return read_text(self._files / "stderr")

    @property
    def returncode(self) -> int | None:
        """None while it runs. As in a shell, 128 plus N means that signal N ended it."""
        code = self._child.poll()
        return 128 - code if code is not None and code < 0 else code

    def send_signal(self, number: int = signal.SIGTERM) -> None:
        """Sends one of the signals that `fakeverbs exec` passes on, or SIGKILL."""
        self._child.send_signal(number)

    def kill(self) -> None:
        """Ends it with SIGKILL."""
        self._child.kill()
        self._child.wait()

    def wait(self, *, check: bool = False) -> subprocess.CompletedProcess[str]:
        """Waits for its end. With `check`, a status other than 0 raises `subprocess.CalledProcessError`."""
        __tracebackhide__ = True
        self._child.wait()
        self._check_fabric()
        result = subprocess.CompletedProcess(self.args, self.returncode or 0, self.stdout, self.stderr)
        if check:
            result.check_returncode()
        return result
