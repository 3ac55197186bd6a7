"""`job.gpus`: the GPUs in the evidence that the broker accepted. Each is reached on first use."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, overload

from keyvouch.gpu.errors import ChannelClosed, NoMockGpu
from keyvouch.sealed import SealedFiles
from keyvouch_attest import sim
from keyvouch_attest.evidence import Machine, Part, Trust
from keyvouch_proto.v1.log_pb2 import Receipt

if TYPE_CHECKING:
    from keyvouch.gpu.client import Gpu


@dataclass(frozen=True)
class Attestation:
    """One accepted request."""

    machine: Machine
    intent: bytes
    devices: Sequence[Part]
    receipt: Receipt
    directory: Path  # the profile's, which is where a sandbox keeps its GPUs' socket


class Gpus(Sequence["Gpu"]):
    def __init__(self, attestation: Attestation, files: SealedFiles, *, simulated: bool) -> None:
        self._attestation, self._files, self._simulated = attestation, files, simulated
        self._closed = False
        # By process: a forked child makes channels of its own, and inherits no held lock.
        self._opened: dict[tuple[int, int], Gpu] = {}
        self._locks: dict[tuple[int, int], threading.RLock] = {}

    def __len__(self) -> int:
        return len(self._attested)

    @overload
    def __getitem__(self, index: int) -> "Gpu": ...

    @overload
    def __getitem__(self, index: slice) -> "list[Gpu]": ...

    def __getitem__(self, index: int | slice) -> "Gpu | list[Gpu]":
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no GPU {index}: this job attested {len(self)}")
        place = os.getpid(), index % len(self)
        with self._locks.setdefault(place, threading.RLock()):
            if place not in self._opened and not self._closed:
                self._opened[place] = self._open(*self._attested[index])
        if self._closed:
            self.close()  # again, in case it was closed during the key exchange
            raise ChannelClosed("the job is closed: use its GPUs inside its `with`")
        return self._opened[place]

    def close(self) -> None:
        self._closed = True
        for gpu in list(self._opened.values()):
            gpu.close()

    @cached_property
    def _attested(self) -> list[tuple[bytes, bytes]]:
        """Each GPU's certified key, and its report."""
        from keyvouch_attest.nvidia.device import SWITCH, verify_device
        from keyvouch_attest.pki.inquiry import Inquiry

        machine, parts = self._attestation.machine, self._attestation.devices
        roots = machine.roots if isinstance(machine, sim.SimulatedMachine) else frozenset()
        inquiry = Inquiry(Trust(datetime.now(UTC), roots))
        devices = [(verify_device(part.attachments["chain.pem"], inquiry), part) for part in parts]
        return [(each.key, part.report) for each, part in devices if each.architecture != SWITCH]

    def _open(self, device_key: bytes, report: bytes) -> "Gpu":
        if not self._simulated:
            raise NoMockGpu(
                "this is a real GPU, whose driver encrypts transfers by itself: "
                'use CUDA as usual, as in tensor.to("cuda")'
            )
        from keyvouch.gpu.channel import Channel
        from keyvouch.gpu.client import Gpu

        attestation = self._attestation
        channel = Channel(attestation.directory, device_key)
        gpu = Gpu(channel, self._files)
        receipt = attestation.receipt.SerializeToString()
        proof = {"receipt": receipt, "intent": attestation.intent, "report": report}
        try:
            channel.ask({"op": "admit"} | {name: part.hex() for name, part in proof.items()})
        except BaseException:
            gpu.close()
            raise
        return gpu
