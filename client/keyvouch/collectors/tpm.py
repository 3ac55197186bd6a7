"""The few TPM 2.0 operations that a guest needs, through tpm2-tools."""

import fcntl
import hashlib
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from keyvouch import locks
from keyvouch.collectors.system import System, needs_root, try_again
from keyvouch_attest.errors import KeyvouchError

DEVICE = "dev/tpmrm0"
_ALL_PCRS = "sha256:all"
_DIGEST_BYTES = 32
_QUOTE_TRIES = 5
_COMMAND_SECONDS = 30


@dataclass(frozen=True)
class Quote:
    message: bytes  # a bare TPMS_ATTEST
    signature: bytes
    pcrs: tuple[bytes, ...]


class Tpm:
    """Uses the owner hierarchy with its empty password."""

    def __init__(self, system: System) -> None:
        self._system, self.device = system, system.root / DEVICE

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other job on this machine is using the TPM."""
        try:
            device = locks.lock(self.device)
        except PermissionError:
            raise needs_root(f"open {self.device}") from None
        with device:
            try:
                yield
            finally:
                fcntl.flock(device, fcntl.LOCK_UN)  # or a child forked meanwhile would keep it

    def indexes(self) -> set[int]:
        listing = self._run("getcap", "handles-nv-index")
        return {int(word, 16) for word in listing.split() if word != b"-"}

    def define(self, index: int, size: int) -> None:
        self._run("nvdefine", hex(index), "-Co", f"--size={size}", "-a", "ownerread|ownerwrite")

    def read(self, index: int) -> bytes:
        return self._run("nvread", hex(index), "-Co")

    def write(self, index: int, data: bytes) -> None:
        self._run("nvwrite", hex(index), "-Co", "--input=-", data=data)

    def quote(self, key: int, nonce: bytes) -> Quote:
        """A quote of every PCR, with the very values that it covers."""
        with TemporaryDirectory(prefix="keyvouch-") as folder:
            message, signature, pcrs = (Path(folder, name) for name in ("quote", "sig", "pcrs"))
            request = ("-c", hex(key), "-l", _ALL_PCRS, "-g", "sha256", "-q", nonce.hex())
            for _ in range(_QUOTE_TRIES):
                self._run("quote", *request, "-m", message, "-s", signature, "--format=plain")
                self._run("pcrread", _ALL_PCRS, "--output", pcrs)
                signed, values = message.read_bytes(), pcrs.read_bytes()
                # The kernel may extend a PCR between the two commands.
                if signed.endswith(hashlib.sha256(values).digest()):
                    starts = range(0, len(values), _DIGEST_BYTES)
                    bank = tuple(values[start : start + _DIGEST_BYTES] for start in starts)
                    return Quote(signed, signature.read_bytes(), bank)
        raise try_again("guest.pcrs_moving", "the PCRs changed after every quote")

    def _run(self, tool: str, *arguments: str | Path, data: bytes = b"") -> bytes:
        program = self._system.program(f"tpm2_{tool}", "run `apt-get install tpm2-tools`")
        try:
            done = subprocess.run(
                [program, f"--tcti=device:{self.device}", *arguments],
                input=data,
                capture_output=True,
                env={},  # variables could name another TPM, or other libraries
                cwd="/",  # the tools take a handle for a file's name, if there is such a file
                timeout=_COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise try_again("guest.tpm", f"the TPM did not answer {program.name}") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in lines if line.startswith("ERROR: ")), "".join(lines))
            raise KeyvouchError(f"{program.name} failed: {cause.removeprefix('ERROR: ')}")
        return done.stdout
