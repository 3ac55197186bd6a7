"""Evidence recorded on real hardware, and ways to spoil one thing in it."""

import json
from dataclasses import replace
from datetime import datetime

import pytest

from keyvouch_attest.evidence import NotGenuine, Trust
from keyvouch_attest.evidence_dir import read_part
from keyvouch_attest.verifier import verify
from tests.shared import shared


def answer(name):
    return json.loads(shared(f"evidence/{name}/case.json").read_text())


def case(name):
    """A case's part, and the time at which it is valid."""
    return read_part(shared(f"evidence/{name}")), Trust(datetime.fromisoformat(answer(name)["at"]))


def at(time):
    return Trust(datetime.fromisoformat(time))


def with_files(part, files):
    """Replace attachments, or remove those given as None."""
    merged = {**part.attachments, **files}
    return replace(part, attachments={name: b for name, b in merged.items() if b is not None})


def flipped(data, index, mask=1):
    spoiled = bytearray(data)
    spoiled[index] ^= mask
    return bytes(spoiled)


def storing(trust, *items):
    """The same trust, with a store of (slot, body) pairs."""
    return replace(trust, stored=lambda wanted: [body for slot, body in items if slot == wanted])


def kept(verified):
    return [(item.slot, item.body) for item in verified.collateral]


def refused(part, trust):
    with pytest.raises(NotGenuine) as caught:
        verify(part, trust)
    return caught.value


def not_made(verified):
    return {reason.rule for reason in verified.unchecked}
