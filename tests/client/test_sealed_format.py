"""The bytes of a sealed file: read and written from their description alone, then spoilt."""

import hashlib
import hmac
import io
import itertools
import os
import zlib

import pytest
import tink
from tink import secret_key_access, streaming_aead
from tink.proto import aes_gcm_hkdf_streaming_pb2, common_pb2, tink_pb2

from keyvouch.sealed import inspect, seal, unseal
from keyvouch_attest.errors import Denied, InputError, VerificationError
from keyvouch_attest.framing import digest, frame
from keyvouch_attest.identity import Identity
from keyvouch_proto.v1.sealed_pb2 import SealedEnvelope, SealedManifest
from tests.client.sealing import (
    DATA,
    FIRST,
    LATER,
    MODEL,
    SEGMENT,
    flip,
    job_with,
    make_key,
    noise,
    plant,
    read,
    snapshot,
    write,
)

EDGES = [0, 1, FIRST - 1, FIRST, FIRST + 1, FIRST + LATER, FIRST + LATER + 1, FIRST + 5 * LATER]
SALT = bytes(range(32))


class Kept(io.BytesIO):
    def close(self):
        """Tink closes the file under its stream."""


def split(data):
    length = 15 + int.from_bytes(data[11:15]) + 4 + 32
    return data[:length], data[length:]


def file_key(salt):
    return digest("sealed file key", MODEL.derive("sealed file share", salt))


def oracle(secret):
    key = aes_gcm_hkdf_streaming_pb2.AesGcmHkdfStreamingKey(
        key_value=hmac.digest(secret, frame("sealed stream key"), "sha256"),
        params={
            "ciphertext_segment_size": SEGMENT,
            "derived_key_size": 32,
            "hkdf_hash_type": common_pb2.SHA256,
        },
    )
    key_data = {
        "type_url": "type.googleapis.com/google.crypto.tink.AesGcmHkdfStreamingKey",
        "value": key.SerializeToString(),
        "key_material_type": tink_pb2.KeyData.SYMMETRIC,
    }
    entry = {"key_data": key_data, "status": "ENABLED", "key_id": 1, "output_prefix_type": "RAW"}
    keyset = tink_pb2.Keyset(primary_key_id=1, key=[entry]).SerializeToString()
    streaming_aead.register()
    handle = tink.proto_keyset_format.parse(keyset, secret_key_access.TOKEN)
    return handle.primitive(streaming_aead.StreamingAead)


def sealed_by_tink(plain, kind=1, body=None, path=b"", **fields):
    key = {"broker": MODEL.id.broker, "name": MODEL.id.name, "version": 1, "test": True}
    body = body or SealedEnvelope(**{"salt": SALT, "keys": [key]} | fields).SerializeToString()
    start = b"\x89KVSEAL\n\x00\x01" + bytes([kind]) + len(body).to_bytes(4) + body
    start += zlib.crc32(start).to_bytes(4)
    mac_key = hmac.digest(file_key(SALT), frame("sealed header key"), "sha256")
    header, output = start + hmac.digest(mac_key, start + path, "sha256"), Kept()
    context = hashlib.sha256(header).digest()
    with oracle(file_key(SALT)).new_encrypting_stream(output, context) as stream:
        stream.write(plain)
    return header + output.getvalue()


@pytest.mark.parametrize("size", EDGES)
def test_tink_decrypts_what_a_job_and_an_owner_seal(tmp_path, size):
    plain = noise(size)
    plant(tmp_path, {"plain": plain})
    seal(tmp_path / "plain", tmp_path / "by-owner", keys=[MODEL])
    for path in (tmp_path / "by-owner", write(job_with(), tmp_path / "by-job", plain)):
        header, stream = split(path.read_bytes())
        primitive = oracle(file_key(SealedEnvelope.FromString(header[15:-36]).salt))
        context = hashlib.sha256(header).digest()
        with primitive.new_decrypting_stream(io.BytesIO(stream), context) as file:
            assert file.read() == plain
        assert (inspect(path).id, inspect(path).size) == (context.hex(), size)


@pytest.mark.parametrize("size", EDGES)
def test_we_decrypt_what_tink_seals(tmp_path, size):
    plain = noise(size)
    plant(tmp_path, {"sealed": sealed_by_tink(plain)})
    assert read(job_with(), tmp_path / "sealed") == plain
    unseal(tmp_path / "sealed", tmp_path / "plain", keys=[MODEL])
    assert (tmp_path / "plain").read_bytes() == plain


def directory_by_tink(root, path, folders=()):
    listing = SealedManifest(folders=folders, files=[{"path": path, "size": 4}])
    manifest = sealed_by_tink(listing.SerializeToString(), kind=2, files=1, size=4)
    member = sealed_by_tink(b"text", 3, hashlib.sha256(split(manifest)[0]).digest(), path)
    return plant(root, {"keyvouch.manifest": manifest, "a/b": member})


def test_we_unseal_a_directory_made_from_the_description(tmp_path):
    unseal(directory_by_tink(tmp_path / "in", b"a/b", [b"a"]), tmp_path / "out", keys=[MODEL])
    assert snapshot(tmp_path / "out") == {"a": None, "a/b": b"text"}


@pytest.mark.parametrize(
    ("path", "folders"),
    [
        (b"../b", []),
        (b"../b", [b".."]),
        (b"a/../../b", [b"a", b"a/..", b"a/../.."]),
        (b"/b", []),
        (b"a//b", [b"a", b"a/"]),
        (b"a/b\0", [b"a"]),
        (b"", []),
        (b"a", [b"a"]),
        (b"a/b", []),
        (b"a/keyvouch.manifest", [b"a"]),
    ],
)
def test_an_authentic_manifest_cannot_escape_the_destination(tmp_path, path, folders):
    source = directory_by_tink(tmp_path / "in", path, folders)
    before = snapshot(tmp_path)
    with pytest.raises(VerificationError, match="unsafe or repeated path"):
        unseal(source, tmp_path / "out", keys=[MODEL])
    assert snapshot(tmp_path) == before


def test_every_byte_of_a_small_file_is_checked(tmp_path):
    job = job_with(MODEL, DATA)
    path = write(job, tmp_path / "file", b"secret")
    for offset in range(path.stat().st_size):
        flip(path, offset)
        if offset < 8:
            error, cause = InputError, "not a sealed file"
        elif offset == 8:
            error, cause = InputError, "format version 257"
        else:
            error, cause = VerificationError, "altered"
        with pytest.raises(error, match=cause):
            job.open(path)
        flip(path, offset)
    assert read(job, path) == b"secret"


@pytest.mark.parametrize("to_recipient", [False, True])
def test_the_mac_catches_a_header_edit_with_a_mended_checksum(tmp_path, to_recipient):
    me = Identity.generate()
    lock = {"recipients": [me.public]} if to_recipient else {"keys": [MODEL]}
    path = plant(tmp_path, {"plain": b"secret"}) / "sealed"
    seal(tmp_path / "plain", path, **lock)
    header, stream = split(path.read_bytes())

    def rebuild(**changes):
        body = SealedEnvelope.FromString(header[15:-36])
        body.MergeFrom(SealedEnvelope(**changes))
        start = header[:11] + body.ByteSize().to_bytes(4) + body.SerializeToString()
        path.write_bytes(start + zlib.crc32(start).to_bytes(4) + header[-32:] + stream)
        return unseal(path, tmp_path / "out", keys=[MODEL], identity=me, overwrite=True)

    assert rebuild().authenticated
    for changes in ({"simulated": True}, {"salt": bytes(32)}, {"size": 1}):
        with pytest.raises(VerificationError, match=r"header .* is altered"):
            rebuild(**changes)


def test_a_header_that_names_no_key_is_refused(tmp_path):
    plant(tmp_path, {"sealed": sealed_by_tink(b"forged", keys=[])})
    with pytest.raises(VerificationError, match=r"header .* is altered"):
        unseal(tmp_path / "sealed", tmp_path / "out", keys=[MODEL])


def test_every_truncation_of_a_small_file_is_refused(tmp_path):
    path = write(job_with(), tmp_path / "file", b"secret")
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        with pytest.raises(VerificationError, match="truncated"):
            job_with().open(path)


SEGMENT_FAULTS = {
    "reordered": lambda s, other: [s[0], s[2], s[1], *s[3:]],
    "repeated": lambda s, other: [s[0], s[1], s[1], *s[3:]],
    "dropped": lambda s, other: [s[0], *s[2:]],
    "cut at an edge": lambda s, other: s[:-1],
    "cut by a byte": lambda s, other: [*s[:-1], s[-1][:-1]],
    "extended by a byte": lambda s, other: [*s, b"\0"],
    "extended by an empty segment": lambda s, other: [*s, bytes(16)],
    "extended by its last segment": lambda s, other: [*s, s[-1]],
    "spliced": lambda s, other: [*s[:3], other[3], *s[4:]],
    "another file's stream": lambda s, other: other,
}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One plaintext, sealed twice under one key."""
    plain, home = noise(FIRST + 6 * LATER), tmp_path_factory.mktemp("twins")
    pairs = [split(write(job_with(), home / name, plain).read_bytes()) for name in "ab"]
    segments = [[s[i : i + SEGMENT] for i in range(0, len(s), SEGMENT)] for _, s in pairs]
    assert read(job_with(), home / "a") == plain
    return plain, pairs[0][0], *segments


@pytest.mark.parametrize("fault", SEGMENT_FAULTS)
def test_no_unauthenticated_byte_is_returned(tmp_path, twins, fault):
    plain, header, segments, other = twins
    plant(tmp_path, {"sealed": header + b"".join(SEGMENT_FAULTS[fault](segments, other))})
    buffer = bytearray(len(plain))
    with pytest.raises(VerificationError, match="altered or truncated"):  # noqa: SIM117
        with job_with().open(tmp_path / "sealed") as file:
            file.readinto(buffer)
    starts = [0, *range(FIRST, len(plain) + 1, LATER)]
    for start, end in itertools.pairwise(starts):
        assert buffer[start:end] in (plain[start:end], bytes(end - start))

    plant(tmp_path, {"out": b"kept"})
    with pytest.raises(VerificationError, match="altered or truncated"):
        unseal(tmp_path / "sealed", tmp_path / "out", keys=[MODEL], overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "sealed"]
    assert (tmp_path / "out").read_bytes() == b"kept"


def test_a_key_of_the_same_name_and_another_secret_is_refused(tmp_path):
    path = write(job_with(), tmp_path / "file", b"secret")
    impostor = type(MODEL)(MODEL.id, MODEL.test, bytes(32))
    with pytest.raises(VerificationError, match=r"header .* is altered"):
        job_with(impostor).open(path)


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        (DATA, "not among the keys"),
        (make_key("acme/gpt2", version=2), "that version is not at hand"),
        (make_key("acme/gpt2", broker="c" * 64), "another broker"),
    ],
)
def test_a_missing_key_is_named(tmp_path, held, cause):
    path = write(job_with(), tmp_path / "file", b"secret")
    with pytest.raises(Denied, match=f"needs key acme/gpt2@1, .*{cause}"):
        job_with(held).open(path)
