"""A confidential VM on any of the platforms, with up to eight confidential GPUs."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, lru_cache, partial
from itertools import chain, repeat
from os import PathLike
from pathlib import Path
from typing import Self, Unpack

from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import GpuState, Machine, Part
from keyvouch_attest.sim import amd, folder, intel, microsoft, nvidia, pki
from keyvouch_attest.sim.assembly import to_spec
from keyvouch_attest.sim.azure import Paravisor
from keyvouch_attest.sim.cpu import Cpu
from keyvouch_attest.sim.faults import Fault, possible
from keyvouch_attest.sim.gpu import Gpu
from keyvouch_attest.sim.settings import Options, Settings, new_serial, settle
from keyvouch_attest.sim.spec import SnpSpec
from keyvouch_attest.sim.tdx import TrustDomain
from keyvouch_attest.sim.vault import Vault

Clock = Callable[[], datetime]

_SYSTEM_CLOCK: Clock = partial(datetime.now, UTC)
_CRLS_SIGNED_AHEAD = 62  # five years
_device = lru_cache(maxsize=256)(Gpu)  # a changed machine keeps most of its devices


class SimulatedMachine(Machine):
    """This object never changes: `changed`, `spoiled`, `sibling` and `at` return new ones.

    A job follows the machine in a folder, so saving there changes it while it runs.
    """

    def __init__(
        self, vault: Vault, settings: Settings, clock: Clock, directory: Path | None = None
    ) -> None:
        self._vault, self._settings, self._clock = vault, settings, clock
        self._spec = to_spec(settings)
        self._directory = directory
        self._stamp: bytes | None = None  # of the folder, when it last held these settings

    @classmethod
    def create(
        cls,
        directory: str | PathLike[str],
        *,
        clock: Clock = _SYSTEM_CLOCK,
        **options: Unpack[Options],
    ) -> Self:
        """Make new roots and a machine under them, in a folder that is absent or empty."""
        settings = settle(options)
        to_spec(settings)  # refuse bad arguments before the slow part
        folder.check_unused(Path(directory))
        return cls(Vault.generate(), settings, clock).save(directory)

    @classmethod
    def load(cls, directory: str | PathLike[str], *, clock: Clock = _SYSTEM_CLOCK) -> Self:
        stamp = folder.stamp(Path(directory))
        machine = cls(*folder.load(Path(directory)), clock, Path(directory).absolute())
        machine._stamp = stamp
        return machine

    def current(self) -> Self:
        stamp = folder.stamp(self._directory) if self._directory else None
        if stamp is None or stamp == self._stamp:
            return self
        machine = self.load(self.directory, clock=self._clock)
        if machine._settings != self._settings:
            return machine
        self._stamp = stamp
        return self

    def attach_gpu(self) -> Self:
        """Plug a new GPU into the machine in this folder. Returns the machine as it then is."""
        return self._replug(None, lambda _: [f"{new_serial()}/0"])

    def remove_gpu(self, index: int) -> Self:
        return self._replug(index, lambda _: [])

    def swap_gpu(self, index: int) -> Self:
        """Put a new GPU in its place, in one step."""
        return self._replug(index, lambda _: [f"{new_serial()}/0"])

    def reset_gpu(self, index: int) -> Self:
        def reset(mark: str) -> list[str]:
            chip, _, resets = mark.partition("/")
            return [f"{chip}/{int(resets) + 1}"]

        return self._replug(index, reset)

    def _replug(self, index: int | None, successors: Callable[[str], list[str]]) -> Self:
        with folder.locked(self.directory):
            machine = self.current()
            marks = list(machine._settings["gpu_marks"])
            if index is None:
                marks += successors("")
            elif 0 <= index < len(marks):
                marks[index : index + 1] = successors(marks[index])
            else:
                raise InputError(f"there is no GPU {index}: the machine has {len(marks)}")
            return machine.changed(gpus=len(marks), gpu_marks=marks).save(self.directory)

    def gpu_marks(self) -> tuple[str, ...]:
        resets = [mark.partition("/")[2] for mark in self._settings["gpu_marks"]]
        return tuple(
            f"{gpu.chip}/{gpu.driver_version}/{count}"
            for gpu, count in zip(self._spec.gpus, chain(resets, repeat("0")), strict=False)
        )

    def save(self, directory: str | PathLike[str]) -> Self:
        """Write to a new folder, or over a machine with the same roots. Returns what was saved."""
        folder.save(Path(directory), self._vault, self._settings, self._signatures_ahead())
        return type(self)(self._vault, self._settings, self._clock, Path(directory))

    def changed(self, **options: Unpack[Options]) -> Self:
        """The same machine with other settings. A TCB lists only the parts that change."""
        return type(self)(self._vault, settle(options, self._settings), self._clock)

    def spoiled(self, *faults: Fault | str) -> Self:
        return self.changed(faults=[*self.faults, *faults])

    def sibling(self, **options: Unpack[Options]) -> Self:
        """Another chip and other GPUs, with the same roots, image and firmware."""
        options["serial"] = options.get("serial") or new_serial()
        return self.changed(**options)

    def at(self, moment: datetime | Clock) -> Self:
        """The same machine at a fixed time, or on another clock."""
        clock = moment if callable(moment) else lambda: moment
        return type(self)(self._vault, self._settings, clock, self._directory)

    @property
    def directory(self) -> Path:
        if self._directory is None:
            raise InputError("this simulated machine is only in memory: save it first")
        return self._directory

    @cached_property
    def roots(self) -> frozenset[str]:
        """Hex SHA-256 of the public keys of the roots that this machine's chains end in."""
        seed, spec = self._vault.seed, self._spec
        roots = [nvidia.device_root(seed), nvidia.rim_root(seed)]
        if spec.azure and spec.azure.ak_certificate:
            roots.append(microsoft.root(seed))
        is_amd = isinstance(spec.cpu, SnpSpec)
        cpu = pki.spki(self._vault.ark) if is_amd else intel.root(seed).subject.spki
        keys = (cpu, *(root.subject.spki for root in roots))
        return frozenset(hashlib.sha256(key).hexdigest() for key in keys)

    @property
    def tee(self) -> str:
        return str(self._settings["tee"])

    @property
    def gpus(self) -> int:
        return len(self._spec.gpus)

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(self._settings["faults"])

    @property
    def possible_faults(self) -> tuple[Fault, ...]:
        """Those that this machine can be given."""
        return possible(self._spec)

    def gpu_state(self) -> GpuState | None:
        return GpuState(self._spec.confidential, self._spec.devtools) if self.gpus else None

    def report_devices(self, nonce: bytes) -> tuple[Part, ...]:
        _check_size("a device nonce", nonce, 32)
        now = self._now()
        return tuple(device.report(nonce, now) for device in (*self._gpus, *self._switches))

    def report_cpu(self, report_data: bytes) -> Part:
        _check_size("report data", report_data, 64)
        return self._cpu.report(report_data, self._now())

    @cached_property
    def _cpu(self) -> Cpu | TrustDomain | Paravisor:
        vault, spec, azure = self._vault, self._spec.cpu, self._spec.azure
        cpu = Cpu(vault, spec) if isinstance(spec, SnpSpec) else TrustDomain(vault.seed, spec)
        return Paravisor(vault.seed, azure, cpu) if azure else cpu

    @cached_property
    def _gpus(self) -> list[Gpu]:
        return [_device(self._vault.seed, gpu) for gpu in self._spec.gpus]

    @cached_property
    def _switches(self) -> list[Gpu]:
        return [_device(self._vault.seed, switch) for switch in self._spec.switches]

    def _now(self) -> datetime:
        now = self._clock()
        if now.utcoffset() is None:
            raise InputError("the simulator's clock must give times with a time zone")
        return now

    def _signatures_ahead(self) -> dict[bytes, bytes]:
        """The RSA signatures that this machine needs in the coming years, spoiled or healthy."""
        recorder, now = replace(self._vault, used=set()), self._now()
        # Whatever the platform, since `changed` makes an AMD machine of any.
        healthy = to_spec(self._settings | {"faults": [], "tee": "snp"})
        for cpu in (self._spec.cpu, healthy.cpu):
            if isinstance(cpu, SnpSpec):
                for period in range(_CRLS_SIGNED_AHEAD):
                    amd.attachments(recorder, cpu, now + period * amd.CRLS.every)
        return {index: recorder.signatures[index] for index in recorder.used}


def _check_size(what: str, value: bytes, size: int) -> None:
    if not isinstance(value, bytes):
        raise InputError(f"{what} must be {size} bytes, not {type(value).__name__}")
    if len(value) != size:
        raise InputError(f"{what} must be {size} bytes, not {len(value)}")
