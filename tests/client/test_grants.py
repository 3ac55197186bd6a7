"""A job's checks of a grant that the true broker signed and logged, but that is still wrong."""

import pytest

import keyvouch
from keyvouch.grants import open_grant
from keyvouch_attest import hpke, statements
from keyvouch_attest.framing import sha256
from keyvouch_attest.identity import Identity
from keyvouch_attest.keys import Key, KeyId
from keyvouch_attest.tlog import merkle
from keyvouch_attest.tlog.checkpoint import LogKey, sign_checkpoint
from keyvouch_proto.v1.broker_pb2 import Grant, KeyBundle
from keyvouch_proto.v1.log_pb2 import Entry, Outcome, Receipt
from keyvouch_proto.v1.statements_pb2 import CreateKey

BROKER, OWNER, STRANGER = (Identity(bytes([n]) * Identity.SEED_BYTES) for n in range(3))
KEY = Key(KeyId(BROKER.public.fingerprint, "dev/k", 1), True, bytes(32))
REQUEST = sha256(b"an intent")


def receive(*, asked=("dev/k",), versions=(1,), signer=OWNER, made_for=BROKER, released=True):
    body = CreateKey(name="dev/k", version=1, test=True, commitment=KEY.commitment)
    creation = statements.sign(signer, body, broker=made_for.public.signing_key, challenge=b"c")
    bundle = KeyBundle(keys=[{"creation": creation, "secret": KEY.secret}]).SerializeToString()
    recipient = hpke.Recipient.generate()
    wrapped = hpke.wrap(bundle, to=recipient.public_key, context=statements.grant_context(REQUEST))
    listed = Outcome.Key(name="dev/k", owner=OWNER.public.fingerprint, versions=versions, test=True)
    outcome = Outcome(keys=[listed]).SerializeToString()
    decision = Entry.Decision(
        released=released, intent=REQUEST, wrapped_keys=sha256(wrapped), outcome=sha256(outcome)
    )
    entry, log_key = (
        Entry(decision=decision).SerializeToString(),
        LogKey.of_broker(BROKER.public.signing_key),
    )
    note = sign_checkpoint(log_key, BROKER.sign, 1, merkle.leaf_hash(entry)).note
    grant = Grant(
        wrapped_keys=wrapped, outcome=outcome, receipt=Receipt(entry=entry, checkpoint=note)
    )
    return open_grant(grant, broker=log_key, request_hash=REQUEST, names=asked, recipient=recipient)


@pytest.mark.parametrize(
    ("spoiled", "cause"),
    [
        ({"asked": ["dev/other"]}, "other keys than those asked for"),
        ({"asked": ["dev/k", "dev/other"]}, "other keys than those asked for"),
        ({"versions": [1, 2]}, "other keys than those asked for"),
        ({"signer": STRANGER}, "not signed by the owner"),
        ({"made_for": STRANGER}, "for another broker"),
        ({"released": False}, "does not grant this request"),
    ],
)
def test_a_logged_grant_must_be_the_right_one(spoiled, cause):
    assert [key.id for key in receive().keys] == [KEY.id]
    with pytest.raises(keyvouch.VerificationError, match=cause):
        receive(**spoiled)
