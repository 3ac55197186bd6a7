"""Log order is authorisation order, and overload is answered. The services run in this process."""

import asyncio
import threading
from contextlib import closing

import pytest

import keyvouch
from keyvouch import collection
from keyvouch_attest import hpke, statements
from keyvouch_attest.identity import Identity
from keyvouch_broker.config import Home
from keyvouch_broker.core import open_broker
from keyvouch_broker.services import workers
from keyvouch_broker.services.members import MemberCalls
from keyvouch_broker.services.release import Release
from keyvouch_proto.v1 import broker_pb2, evidence_pb2, log_pb2
from keyvouch_proto.v1 import statements_pb2 as says
from tests.broker.by_hand import refused, release_request


class Inside:
    """Stops a release between its decision and its entry."""

    def __init__(self, own, broker, pool):
        self.broker, self.dev = broker, Identity.load(own.identity)
        self.release, self.members = Release(broker, pool), MemberCalls(broker, pool)

    def terms(self):
        request = broker_pb2.ChallengeRequest(nonce=bytes(32)).SerializeToString()
        challenge = asyncio.run(self.release.get_challenge(request)).challenge
        return {"broker": self.broker.identity.public.signing_key, "challenge": challenge}

    def decide(self, machine):
        recipient = hpke.Recipient.generate().public_key
        intent = evidence_pb2.Intent(
            recipient=recipient, asks=[self.terms() | {"keys": ["dev/model"]}]
        )
        evidence = collection.collect(machine, intent.SerializeToString())
        return self.release._judge(release_request(intent, evidence).SerializeToString())[0]

    def commit(self, write):
        return self.broker.writer.submit(write).result()

    def set_policy(self, toml):
        body = says.SetPolicy(name="dev/model", version=2, toml=toml)
        request = broker_pb2.Request(statement=statements.sign(self.dev, body, **self.terms()))
        asyncio.run(self.members.call("SetPolicy", request.SerializeToString()))


@pytest.fixture
def inside(own):
    with open_broker(Home(own.directory)) as broker, closing(workers.Workers("test", 1)) as pool:
        yield Inside(own, broker, pool)


def test_a_release_is_not_logged_after_a_policy_that_it_did_not_see(inside, box, fleet_policy):
    early, late = inside.decide(box.machine), inside.decide(box.machine)
    assert inside.commit(early).index
    inside.set_policy(fleet_policy)
    with refused("broker.changed", kind=keyvouch.RetryLater):
        inside.commit(late)


def test_a_release_is_not_logged_after_a_revocation_that_it_did_not_see(inside, box):
    machine = box.machine.sibling()
    revoked, unrelated = inside.decide(machine), inside.decide(box.machine)
    with refused("nvidia.revoked"):
        inside.decide(machine.spoiled("revoked-gpu"))
    with refused("broker.changed", kind=keyvouch.RetryLater):
        inside.commit(revoked)
    assert inside.commit(unrelated).index


def test_a_duplicate_in_a_batch_fails_alone(inside, box):
    first, second = inside.decide(box.machine), inside.decide(box.machine)
    inside.broker.writer.close()
    one, duplicate, two = inside.broker.ledger.append([first, first, second])
    assert duplicate.rules == {"challenge.spent"}
    assert isinstance(one, log_pb2.Receipt)
    assert two.index == one.index + 1


def test_a_queue_refuses_when_full_drops_the_cancelled_and_gives_up_on_the_late(monkeypatch):
    monkeypatch.setattr(workers, "_QUEUE_LIMIT", 3)
    monkeypatch.setattr(workers, "_LONGEST_WAIT_SECONDS", 0.2)
    done, started, go = [], threading.Event(), threading.Event()

    async def storm(pool):
        blocker = asyncio.create_task(pool.run(lambda: (started.set(), go.wait())))
        await asyncio.to_thread(started.wait)
        late, cancelled = (asyncio.create_task(pool.run(lambda: done.append(1))) for _ in range(2))
        await asyncio.sleep(0)
        with refused("broker.busy", kind=keyvouch.RetryLater):
            await pool.run(lambda: done.append(1))
        cancelled.cancel()
        await asyncio.sleep(0.25)
        go.set()
        await blocker
        with refused("broker.busy", kind=keyvouch.RetryLater):
            await late
        return await pool.run(lambda: "served")

    with closing(workers.Workers("test", 1)) as pool:
        assert asyncio.run(storm(pool)) == "served"
    assert done == []
