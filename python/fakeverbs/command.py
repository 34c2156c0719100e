"""Finds the `fakeverbs` command without looking in PATH."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from pathlib import Path

VARIABLE = "FAKEVERBS_COMMAND"


def locate() -> Path:
    """The command that FAKEVERBS_COMMAND names, or else the one that was installed with this package."""
    chosen = os.environ.get(VARIABLE)
    command = Path(chosen).absolute() if chosen else _installed()
    if command is None or not command.is_file():
        where = f"{VARIABLE} is {chosen!r}" if chosen else "it was not installed with this package"
        raise FileNotFoundError(f"the fakeverbs command is missing ({where}): install the wheel, or set {VARIABLE}")
    return command


@functools.cache
def _installed() -> Path | None:
    for distribution in importlib.metadata.distributions(name="fakeverbs"):
        for file in distribution.files or []:
            if file.name == "fakeverbs":
                # `pip install --target` moves the command after it has recorded the path.
                candidates = [Path(str(file.locate())), Path(str(distribution.locate_file("bin/fakeverbs")))]
                return next((path.resolve() for path in candidates if path.is_file()), None)
    return None
