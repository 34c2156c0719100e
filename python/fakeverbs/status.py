"""The live fabric, as `fakeverbs status --json` prints it. Later releases may add keys."""

from __future__ import annotations

from typing import TypedDict


class Port(TypedDict):
    """A port. Its bytes are RDMA payload since the fabric started."""

    port: int
    link: str
    network: str
    state: str
    lid: int
    netdev: str | None
    addresses: list[str]
    tx_bytes: int
    rx_bytes: int
    tx_packets: int
    rx_packets: int


class QueuePair(TypedDict):
    qpn: int
    transport: str
    state: str
    pid: int
    peer: str | None
    peer_qpn: int | None


class Device(TypedDict):
    name: str
    model: str
    ports: list[Port]
    qps: list[QueuePair]


class Listener(TypedDict):
    """An rdma_cm id that listens."""

    space: str
    address: str
    port: int


class Node(TypedDict):
    name: str
    address: str
    devices: list[Device]
    listeners: list[Listener]


class Status(TypedDict):
    isolation: str
    seed: int
    supervisor_pid: int
    nodes: list[Node]
