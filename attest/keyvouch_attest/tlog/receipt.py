"""Receipts: proof that one entry is in a broker's log."""

from keyvouch_attest import wire
from keyvouch_attest.errors import VerificationError
from keyvouch_attest.tlog.checkpoint import Checkpoint, LogKey, open_checkpoint
from keyvouch_attest.tlog.merkle import leaf_hash, verify_inclusion
from keyvouch_proto.v1 import log_pb2


def open_receipt(receipt: log_pb2.Receipt, key: LogKey) -> tuple[log_pb2.Entry, Checkpoint]:
    checkpoint = open_checkpoint(receipt.checkpoint, key)
    verify_inclusion(
        leaf_hash(receipt.entry), receipt.index, checkpoint.size, receipt.proof, checkpoint.root
    )
    return wire.parse(log_pb2.Entry, receipt.entry, VerificationError), checkpoint
