"""A hostile host, which stands between jobs and their mock GPUs."""

import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Self

from keyvouch import job, settings
from keyvouch.gpu import bus
from keyvouch.gpu.ring import LANES, Direction, Doorbell
from keyvouch.sandbox.box import Sandbox
from keyvouch.testing.relay import Buffer, Relay
from keyvouch_attest.errors import InputError
from keyvouch_attest.framing import sha256
from keyvouch_attest.sim.device_keys import device_keys


class Attack(StrEnum):
    """What the host does with one buffer."""

    FLIP = "flip"  # changes one bit
    REPLAY = "replay"  # delivers an earlier one of that lane and direction in its place
    REORDER = "reorder"  # delivers it after the next one
    DROP = "drop"
    REFLECT = "reflect"  # sends it back to its sender
    SWAP_LANES = "swap-lanes"  # delivers it on another lane
    SWAP_GPUS = "swap-gpus"  # delivers one from another channel in its place
    RACE = "race"  # keeps changing it and every later one, to and fro, while they are read
    STALL = "stall"  # delivers neither it nor any later one


class HostileHost:
    """Records all that crosses it, and is honest until told otherwise.

    Jobs reach it through `attest`, `profile` or `environment`, and run unchanged.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self.buffers: list[Buffer] = []
        self.attacks_made = 0
        self._sandbox = sandbox
        self._recorded: list[bytes] = []
        self._plan: tuple[Attack, Direction, int] | None = None
        self._held: dict[tuple[int, int, Direction], bytes] = {}
        self._routes: dict[bytes, bytes] = {}
        self._relays: list[tuple[Relay, threading.Thread]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        # A job looks for its GPUs beside its profile.
        self._home = Path(tempfile.mkdtemp(prefix="keyvouch-host-"))
        self.profile = Path(shutil.copy(self._sandbox.profile, self._home))
        self._listener = Doorbell(bus.listen(self._home))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.hang_up()
        self._acceptor.join()
        self._listener.socket.close()
        for relay, thread in self._relays:
            relay.hang_up()
            thread.join()
        shutil.rmtree(self._home)

    @property
    def environment(self) -> dict[str, str]:
        """The sandbox's variables, for a job in another process."""
        return self._sandbox.environment | {settings.PROFILE: str(self.profile)}

    def attest(self, keys: Sequence[str]) -> job.Job:
        machine = self._sandbox.machine.current()
        return job.attest(keys, profile=self.profile, simulator=machine, timeout=0)

    def saw(self, needle: bytes) -> bool:
        """Search every buffer, doorbell and key exchange, and what ended channels left behind."""
        seen = [*self._recorded, *(buffer.data for buffer in self.buffers)]
        return any(needle in data for data in seen)

    def attack(self, attack: Attack | str, *, toward: str = "gpu", skip: int = 0) -> None:
        """Let `skip` buffers pass toward the "gpu" or the "job", and attack the next."""
        if attack not in list(Attack) or toward not in ("gpu", "job"):
            raise InputError(f"the attacks are {', '.join(Attack)}, toward the gpu or the job")
        self._plan = Attack(attack), Direction[f"TO_{toward.upper()}"], skip

    def misroute(self, gpu: int, *, to: int) -> None:
        """From now on, connect whoever asks for one GPU to another."""
        addresses = [sha256(key.public) for key in device_keys(self._sandbox.machine.current())]
        self._routes[addresses[gpu]] = addresses[to]

    def _accept(self) -> None:
        with suppress(OSError):  # the listener was shut down
            while True:
                end, _ = self._listener.socket.accept()
                relay = Relay(len(self._relays), Doorbell(end), self._recorded.append)
                arguments = self._sandbox.directory, self._route, self._intercept
                thread = threading.Thread(target=relay.run, args=arguments, daemon=True)
                self._relays.append((relay, thread))
                thread.start()

    def _route(self, address: bytes) -> bytes:
        return self._routes.get(address, address)

    def _intercept(self, relay: Relay, buffer: Buffer) -> None:
        lane, direction, data = buffer.lane, buffer.direction, buffer.data
        way = buffer.channel, lane, direction
        with self._lock:
            substitute = self._substitute(buffer)
            attack = self._attack_due(direction, possible=substitute is not None)
            self.buffers.append(buffer)
        match attack:
            case Attack.DROP | Attack.STALL:
                pass
            case Attack.REORDER:
                self._held[way] = data
            case Attack.REFLECT:
                relay.deliver(lane, direction.opposite, data)
            case Attack.SWAP_LANES:
                relay.deliver((lane + 1) % LANES, direction, data)
            case _:
                data = substitute if attack and substitute else data
                relay.deliver(lane, direction, data, race=attack is Attack.RACE)
                if held := self._held.pop(way, None):
                    relay.deliver(lane, direction, held)

    def _attack_due(self, direction: Direction, *, possible: bool) -> Attack | None:
        if not self._plan or self._plan[1] != direction:
            return None
        attack, _, skip = self._plan
        if skip or not possible:
            self._plan = attack, direction, max(0, skip - 1)
            return None
        if attack not in (Attack.RACE, Attack.STALL):
            self._plan = None
        self.attacks_made += 1
        return attack

    def _substitute(self, buffer: Buffer) -> bytes | None:
        """What the planned attack would put in this buffer's place. None if it has nothing yet."""
        attack = self._plan[0] if self._plan else None
        if attack is Attack.FLIP:
            changed = bytearray(buffer.data)
            changed[len(changed) // 2] ^= 1
            return bytes(changed)
        if attack not in (Attack.REPLAY, Attack.SWAP_GPUS):
            return buffer.data
        fitting = [
            each.data
            for each in self.buffers
            if (each.lane, each.direction) == (buffer.lane, buffer.direction)
            and (each.channel == buffer.channel) == (attack is Attack.REPLAY)
        ]
        # One of the same size is the hardest to notice.
        return min(reversed(fitting), key=lambda d: len(d) != len(buffer.data), default=None)
