"""An emulated RDMA cluster for each test: the `fabric` fixture of pytest, and the types that it gives."""

from .fabric import Fabric, FabricError, Options
from .process import Process
from .status import Device, Listener, Node, Port, QueuePair, Status

__all__ = ["Device", "Fabric", "FabricError", "Listener", "Node", "Options", "Port", "Process", "QueuePair", "Status"]
