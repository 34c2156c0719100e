"""A fabric that lives as long as one `fakeverbs run`, and the commands that reach into it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Union, cast

from . import command
from .process import Process, read_text
from .status import Port, Status

StrPath = Union[str, "os.PathLike[str]"]

# Keeps `fakeverbs run` going until its stdin closes, which also happens if this process is killed.
HOLD = 'printf "%s\\0" "$FAKEVERBS_FABRIC"; exec >&-; read -r _; exit 0'
POLL_SECONDS = 0.02


class FabricError(Exception):
    """The fabric did not start, refused a command, ran out of time or found misuse."""


@dataclass(frozen=True)
class Options:
    """The options of `fakeverbs run`, which are also the arguments of the `fabric` marker."""

    topology: StrPath = "ib-pair"
    isolation: Literal["auto", "mount", "preload"] = "auto"
    strict: bool = False
    chaos: bool = False
    no_cm_grace: bool = False
    seed: int | None = None
    #: A file, or True for one in the fabric's `directory`.
    trace: StrPath | bool = False
    pcap: StrPath | bool = False
    #: The seconds after which the fabric ends and reports who waits for what.
    timeout: float | None = None


class Fabric:
    """A running fabric. `directory` must exist, and takes its logs and the output of its programs."""

    def __init__(self, options: Options, directory: Path) -> None:
        __tracebackhide__ = True
        self.options = options
        self.directory = directory.absolute()
        self.trace = self._recording(options.trace, "trace.jsonl")
        self.pcap = self._recording(options.pcap, "packets.pcap")
        #: Every program that `run` or `start` has started, in order.
        self.processes: list[Process] = []
        self._command = command.locate()
        self._log = self.directory / "fakeverbs.log"
        self._ended = False
        # Scripts on the nodes find this build first, and no other program changes its place in PATH.
        self._programs = self.directory / "bin"
        self._programs.mkdir()
        (self._programs / "fakeverbs").symlink_to(self._command)

        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        with self._log.open("wb") as log:
            words = [str(self._command), "run", *self._flags(), "--", "/bin/sh", "-c", HOLD]
            self._holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        self._site = self._read_site()
        #: The seed that replays this fabric's random choices.
        self.seed = self.status()["seed"]

    def run(
        self,
        node: str,
        args: Sequence[StrPath],
        *,
        input: str = "",
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        check: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program on a node and waits for it. `env` adds to this process's environment."""
        __tracebackhide__ = True
        return self.start(node, args, input=input, env=env, cwd=cwd).wait(check=check)

    def start(
        self,
        node: str,
        args: Sequence[StrPath],
        *,
        input: str = "",
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
    ) -> Process:
        """Starts a program on a node, in the background."""
        __tracebackhide__ = True
        if isinstance(args, str):
            raise TypeError(f'give the program and its arguments as a list, such as ["sh", "-c", {args!r}]')
        names = [it["name"] for it in self.status()["nodes"]]
        if node not in names:
            raise FabricError(f"there is no node {node!r}; the nodes are {', '.join(names)}")
        words = [os.fspath(word) for word in args]
        files = self.directory / f"process-{len(self.processes) + 1}"
        files.mkdir()
        (files / "stdin").write_text(input, encoding="utf-8")
        with open(files / "stdin") as stdin, open(files / "stdout", "w") as out, open(files / "stderr", "w") as err:
            launch = [str(self._command), "exec", node, "--", *words]
            child = subprocess.Popen(launch, stdin=stdin, stdout=out, stderr=err, cwd=cwd, env=self._environment(env))
        self.processes.append(Process(node, words, child, files, self._check))
        return self.processes[-1]

    def fault(self, words: str) -> None:
        """Applies a fault, such as "link-down node2 --for 200ms". It is in effect on return."""
        __tracebackhide__ = True
        self._ask("fault", *words.split())

    def status(self) -> Status:
        """The ports with their traffic, the queue pairs and the rdma_cm listeners."""
        __tracebackhide__ = True
        return cast(Status, json.loads(self._ask("status", "--json")))

    def port(self, name: str) -> Port:
        """The port "NODE/DEVICE/PORT"."""
        __tracebackhide__ = True
        ports = {
            f"{node['name']}/{device['name']}/{port['port']}": port
            for node in self.status()["nodes"]
            for device in node["devices"]
            for port in device["ports"]
        }
        if name not in ports:
            raise FabricError(f"there is no port {name!r}; the ports are {', '.join(ports)}")
        return ports[name]

    def wait_until(self, condition: Callable[[], object], *, timeout: float = 30) -> None:
        """Calls `condition` until it gives something true, for at most `timeout` seconds."""
        __tracebackhide__ = True
        if not self._poll(condition, timeout):
            raise FabricError(f"the condition was still false after {timeout} s")

    def wait_for_listener(self, server: Process, port: int, *, timeout: float = 30) -> None:
        """Waits until the node of `server` listens on a TCP or rdma_cm port. It fails if `server` ends first."""
        __tracebackhide__ = True
        if not self._poll(lambda: server.returncode is not None or self._listens(server.node, port), timeout):
            raise FabricError(f"{server}: nothing listened on port {port} within {timeout} s")
        if server.returncode is not None and not self._listens(server.node, port):
            raise FabricError(f"{server}: it ended with status {server.returncode} before it listened on port {port}")

    @property
    def explanations(self) -> str:
        """What `--explain` has printed so far. A line comes a quarter of a second after its failure."""
        return read_text(self._log)

    def stop(self) -> None:
        """Ends the fabric and its programs. It fails if the time had run out, or `strict` found misuse."""
        __tracebackhide__ = True
        if self._ended:
            return
        self._ended = True
        self._holder.communicate()
        for process in self.processes:
            process.kill()
        if self._holder.returncode != 0:
            raise FabricError(f"the fabric ended with status {self._holder.returncode}\n{self.explanations}".rstrip())

    def _recording(self, choice: StrPath | bool, name: str) -> Path | None:
        if isinstance(choice, bool):
            return self.directory / name if choice else None
        return Path(choice).absolute()

    def _flags(self) -> list[str]:
        options = self.options
        values = {
            "fabric": os.fspath(options.topology),
            "isolation": options.isolation,
            "seed": options.seed,
            "trace": self.trace,
            "pcap": self.pcap,
            "timeout": None if options.timeout is None else f"{round(options.timeout * 1000)}ms",
        }
        switches = {
            "explain": True,
            "strict": options.strict,
            "chaos": options.chaos,
            "no-cm-grace": options.no_cm_grace,
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return flags + [f"--{name}" for name, on in switches.items() if on]

    def _read_site(self) -> str:
        __tracebackhide__ = True
        assert self._holder.stdout is not None
        # `fakeverbs run` keeps its own copy of the pipe open, so the path's end is marked.
        site = b""
        while not site.endswith(b"\0"):
            more = os.read(self._holder.stdout.fileno(), 4096)
            if not more:
                self._holder.communicate()
                raise FabricError(f"the fabric did not start\n{self.explanations}".rstrip())
            site += more
        return os.fsdecode(site[:-1])

    def _environment(self, additions: Mapping[str, str] | None = None) -> dict[str, str]:
        variables = {**os.environ, **(additions or {}), "FAKEVERBS_FABRIC": self._site}
        variables["PATH"] = os.pathsep.join([str(self._programs), variables.get("PATH") or os.defpath])
        # If pytest itself runs on a node of another fabric, these would make the command a member of this one.
        for name in ["FAKEVERBS_NODE", "FAKEVERBS_ISOLATION"]:
            variables.pop(name, None)
        return variables

    def _call(self, *words: str) -> subprocess.CompletedProcess[str]:
        launch = [str(self._command), *words]
        env = self._environment()
        return subprocess.run(launch, capture_output=True, encoding="utf-8", errors="replace", env=env, check=False)

    def _ask(self, *words: str) -> str:
        __tracebackhide__ = True
        answer = self._call(*words)
        if answer.returncode != 0:
            self._check()
            raise FabricError(answer.stderr.strip())
        return answer.stdout

    def _check(self) -> None:
        """Fails with the fabric's own report if it has ended by itself."""
        __tracebackhide__ = True
        if self._ended:
            return
        if self._deadline is not None and time.monotonic() >= self._deadline:
            # Its clock started a moment after ours, and it prints the hang report last.
            self._holder.wait()
        if self._holder.poll() is not None:
            self.stop()

    def _poll(self, condition: Callable[[], object], timeout: float) -> bool:
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while True:
            holds = bool(condition())
            self._check()
            if holds or time.monotonic() >= deadline:
                return holds
            time.sleep(POLL_SECONDS)

    def _listens(self, node: str, port: int) -> bool:
        listeners = [it for each in self.status()["nodes"] if each["name"] == node for it in each["listeners"]]
        if any(listener["port"] == port for listener in listeners):
            return True
        sockets = self._call("exec", node, "--", "/bin/cat", "/proc/net/tcp", "/proc/net/tcp6").stdout
        return re.search(f":{port:04X} 0+:0000 0A ", sockets) is not None
