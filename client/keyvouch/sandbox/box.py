"""The sandbox as a Python object."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, Unpack

from keyvouch import job, locks, policies, settings
from keyvouch.lease.holder import OnStop
from keyvouch.member import Member
from keyvouch.mock_gpu.settings import GpuSettings
from keyvouch.sandbox import lifecycle
from keyvouch.sandbox.folder import Folder
from keyvouch.settings import StrPath
from keyvouch_attest.errors import InputError, KeyvouchError
from keyvouch_attest.evidence import Trust
from keyvouch_attest.framing import digest
from keyvouch_attest.identity import Identity
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.policy import draft_policy
from keyvouch_attest.profile import Profile
from keyvouch_attest.sim import Fault, SimulatedMachine
from keyvouch_attest.sim.settings import Options


class Sandbox:
    """A real broker, a simulated machine with mock GPUs, and `dev`: owner, operator, auditor.

    The broker runs inside a `with` block. All else stays in `directory` for the next one.
    """

    machine: SimulatedMachine

    def __init__(
        self, directory: StrPath, *, gpu_memory: int | None = None, **machine: Unpack[Options]
    ) -> None:
        """`machine` holds the simulator's settings, such as gpus=8. `gpu_memory` is in bytes."""
        self._gpus = None
        if gpu_memory is not None:
            self._gpus = GpuSettings.from_table({"memory": gpu_memory}, "gpu_memory")
        self.directory = Path(directory).absolute()
        self._folder, self._options = Folder(self.directory), machine
        self.profile, self.identity = self._folder.profile, self._folder.identity

    def __enter__(self) -> Self:
        self._presence = lifecycle.join(self._folder, self._options)
        if self._gpus:
            self._gpus.save(self._folder.gpu_settings)
        self.machine = SimulatedMachine.load(self._folder.machine)
        return self

    def __exit__(self, *_: object) -> None:
        self._presence.close()
        lifecycle.await_stop(self._folder)

    def keep_running(self) -> None:
        """Leave the broker up after the `with` block, until `stop`."""
        self._folder.keep.touch()

    def stop(self) -> None:
        if not self._folder.control.exists():
            raise InputError(f"{self.directory} is not a sandbox")
        self._folder.keep.unlink(missing_ok=True)
        lifecycle.await_stop(self._folder)

    @contextmanager
    def outage(self) -> Iterator[None]:
        """The broker is down inside this block, and then restarts. The GPUs stay up."""
        lifecycle.set_outage(self._folder, down=True)
        try:
            yield
        finally:
            lifecycle.set_outage(self._folder, down=False)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point `keyvouch` and `keyvouch.attest` at this sandbox."""
        return {
            settings.PROFILE: str(self.profile),
            settings.IDENTITY: str(self.identity),
            settings.SIMULATOR: str(self._folder.machine),
            settings.STATE: str(self._folder.state),
        }

    def spoiled_environment(self, faults: Sequence[Fault | str]) -> dict[str, str]:
        """The same, on a machine with these faults."""
        if not faults:
            return self.environment
        machine = self.machine.current().spoiled(*faults)
        name = digest("faults", *sorted(machine.faults)).hex()[:16]
        with locks.lock(self._folder.control):
            self._folder.spoiled_machines.mkdir(exist_ok=True)
            saved = machine.save(self._folder.spoiled_machines / name)
        return self.environment | {settings.SIMULATOR: str(saved.directory)}

    def member(self, identity: Identity | None = None) -> Member:
        """A connection as `dev`, or as someone else."""
        identity = identity or Identity.load(self.identity)
        return Member(Profile.load(self.profile), identity, self._folder.state)

    def draft_policy(self) -> str:
        """A policy that admits the sandbox's machine."""
        machine = self.machine.current()
        trust = Trust(datetime.now(UTC), machine.roots)
        return draft_policy(verify_machine(policies.gather([], machine), trust))

    def create_key(self, name: str, policy: str | None = None) -> str:
        """Make a test key with a policy, by default the drafted one. Returns its name."""
        with self.member() as owner:
            owner.create_key(name)
            owner.set_policy(name, policy or self.draft_policy())
        return name

    def attest(
        self,
        keys: Sequence[str],
        *,
        faults: Sequence[Fault | str] = (),
        machine: SimulatedMachine | None = None,
        label: str = "",
        on_stop: OnStop | None = None,
        grace: float | None = None,
    ) -> job.Job:
        """`keyvouch.attest` in this sandbox, without waiting when the answer is "retry later"."""
        machine = machine or self.machine.current()
        machine = machine.spoiled(*faults) if faults else machine
        return job.attest(
            keys,
            label=label,
            on_stop=on_stop,
            grace=grace,
            profile=self.profile,
            simulator=machine,
            timeout=0,
        )

    def run(
        self, *arguments: StrPath, check: bool = True, faults: Sequence[Fault | str] = ()
    ) -> subprocess.CompletedProcess[str]:
        """Run the `keyvouch` command in this sandbox, and capture its output."""
        result = subprocess.run(
            [sys.executable, "-P", "-m", "keyvouch", *arguments],
            env=os.environ | self.spoiled_environment(faults),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if check and result.returncode:
            raise KeyvouchError(f"keyvouch {arguments[0]} failed: {result.stderr.strip()}")
        return result
