"""Getting a lease from the broker, and keeping it."""

import random
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from keyvouch import collection, settings
from keyvouch.connection import Connection, pauses
from keyvouch.grants import open_grant
from keyvouch.lease import clock
from keyvouch.lease.forks import gate
from keyvouch.lease.holder import Lease, OnStop, log, spawn
from keyvouch.lease.term import Attestation, Term
from keyvouch.settings import StrPath
from keyvouch_attest import hpke, messages, sim
from keyvouch_attest.errors import Denied, Reason, RetryLater, VerificationError
from keyvouch_attest.evidence import Machine
from keyvouch_attest.framing import sha256
from keyvouch_proto.v1.broker_pb2 import EvidenceRequest, Grant
from keyvouch_proto.v1.evidence_pb2 import Intent

_JITTER = 0.2  # renewals come up to this much early, so that a fleet spreads out
_GPU_POLL_SECONDS = 0.5
_TRIES_PER_LEASE = 20  # at least, or a short lease would end during one pause
# How long a fork waits for the broker. It doubles each time that a fork cuts a renewal short, so
# that a job which forks all the time still gets one through.
_FIRST_PATIENCE, _LONGEST_PATIENCE = 0.25, 4.0


class Renewer:
    def __init__(
        self,
        keys: Sequence[str],
        *,
        label: str,
        profile: StrPath | None,
        simulator: Machine | StrPath | None,
        grace: float,
    ) -> None:
        self._keys, self._label, self._grace = keys, label, grace
        self._machine = collection.find_machine(simulator)
        self._profile_path = settings.profile_path(profile).absolute()
        # Read once: whoever can write the file later must not choose the broker.
        self._profile = settings.load_profile(profile)
        self._longest = 0
        self._closed = threading.Event()
        self._patience = _FIRST_PATIENCE
        self._connection = Connection(self._profile)

    def begin(self, timeout: float, on_stop: OnStop | None = None) -> Lease:
        """Attest, and from then on renew. The caller starts the lease."""
        with closing(self._connection) as connection:
            term = connection.retrying(lambda: self._exchange(renews=0), timeout)
        lease = Lease(term, on_stop)
        if isinstance(self._machine, sim.SimulatedMachine):
            lease.present_gpus = self._present_gpus
        lease.on_close(self._closed.set)
        spawn(self._keep, weakref.ref(lease), replace(term, keys=()))
        return lease

    def _exchange(self, renews: int) -> Term:
        connection, machine = self._connection, self._machine.current()
        # Counted from here, so that holding a reply back cannot lengthen the lease.
        began = clock.now()
        challenge, _ = connection.challenge()
        recipient = hpke.Recipient.generate()
        ask = Intent.Ask(
            broker=connection.signing_key, challenge=challenge, keys=self._keys, renews=renews
        )
        intent = Intent(recipient=recipient.public_key, job=self._label, asks=[ask])
        raw, marks = intent.SerializeToString(), machine.gpu_marks()
        evidence = collection.collect(machine, raw)
        request = EvidenceRequest(intent=raw, evidence=messages.encode_evidence(evidence))
        grant = connection.call("ReleaseKeys", request, Grant)
        granted = open_grant(
            grant,
            broker=connection.log_key,
            request_hash=sha256(raw),
            names=self._keys,
            recipient=recipient,
        )
        machine.admit_work(marks)
        devices = tuple(
            (part.attachments.get("chain.pem", b""), part.report) for part in evidence.devices
        )
        simulated = granted.entry.decision.simulated
        roots = machine.roots if simulated and isinstance(machine, sim.SimulatedMachine) else ()
        seconds = granted.outcome.lease_seconds
        # The owner's policy bounds the grace. The longest lease counts, because leases shrink
        # towards a policy's end date, which is just when the job needs time to checkpoint.
        self._longest = max(self._longest, seconds)
        return Term(
            keys=tuple(granted.keys),
            names=tuple(str(key.id) for key in granted.keys),
            attestation=Attestation(
                raw, devices, marks, frozenset(roots), grant.receipt, self._profile_path
            ),
            simulated=simulated,
            first_index=renews or grant.receipt.index,
            seconds=seconds,
            ends=began + seconds,
            grace=min(self._grace, self._longest),
            present=marks,
        )

    def _keep(self, reference: "weakref.ref[Lease]", term: Term) -> None:
        def update(change: Callable[[Term], Term]) -> None:
            if lease := reference():
                lease.update(change)

        try:
            while self._await_turn(term, update) and (renewed := self._renew(term, update)):
                term = renewed
        except Exception as error:  # whatever it is, the job must hear that renewals are over
            reasons = (Reason("lease.failed", f"a renewal failed: {error}"),)
            denial = error.reasons if isinstance(error, Denied) else None
            update(lambda term: term.stopped(denial or reasons))

    def _await_turn(self, term: Term, update: "_Update") -> bool:
        """Wait until a renewal is due, or the GPUs change. False if the lease was closed."""
        share = random.SystemRandom().uniform(1 - _JITTER, 1) / 3
        due = term.ends - term.seconds * (1 - share)
        while not self._closed.wait(min(_GPU_POLL_SECONDS, clock.wait_for(due))):
            if self._note_gpus(term, update) or clock.now() >= due:
                return True
        return False

    def _note_gpus(self, term: Term, update: "_Update") -> bool:
        """Whether the GPUs differ from those that were attested."""
        with gate.closed():
            present = self._present_gpus()
        if present == term.attestation.marks:
            return False
        update(lambda term: replace(term, present=present))
        if not set(present) <= set(term.attestation.marks):
            with gate.closed():
                self._machine.hold_work()
        return True

    def _present_gpus(self) -> tuple[str, ...]:
        self._machine = self._machine.current()
        return self._machine.gpu_marks()

    def _renew(self, term: Term, update: "_Update") -> Term | None:
        """The new term, less its keys. None if the lease has ended or was closed."""
        self._patience = _FIRST_PATIENCE
        for pause in pauses(term.seconds / _TRIES_PER_LEASE):
            if clock.now() >= term.ends:
                break
            try:
                renewed = self._attempt(term)
            except (RetryLater, VerificationError) as error:
                log.info("a renewal failed, and will be tried again: %s", error)
                trouble = str(error)
                update(lambda term: replace(term, trouble=trouble))  # noqa: B023
            else:
                update(lambda _: renewed)  # noqa: B023 (both are called at once)
                return replace(renewed, keys=())
            if self._closed.wait(pause):
                break
            self._note_gpus(term, update)
        return None

    def _attempt(self, term: Term) -> Term:
        connection = self._connection
        # A broker that has gone silent must leave time to try it, or another replica, again.
        connection.limit_calls(term.seconds / 3)
        # Closed each time: gRPC's threads and sockets do not survive the forks of a training job.
        with gate.closed(self._patience, self._interrupt), closing(connection):
            return self._exchange(renews=term.first_index)

    def _interrupt(self) -> None:
        self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
        self._connection.interrupt()


_Update = Callable[[Callable[[Term], Term]], None]
