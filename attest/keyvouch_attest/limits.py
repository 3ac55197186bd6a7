"""The sizes past which Keyvouch refuses quickly."""

MIB = 1 << 20

REQUEST_BYTES = 4 * MIB
INTENT_BYTES = MIB // 4
DEVICES = 128
KEYS_PER_REQUEST = 256
KEY_VERSIONS = 100  # of one key, not counting the revoked
IDENTITY_ROTATIONS = 100  # between two uses of the recovery key
HOLD_REASON_CHARACTERS = 500
POLICY_BYTES = 2 * MIB
NAME_CHARACTERS = 128
JOB_LABEL_CHARACTERS = 256
SETTINGS_BYTES = MIB
SEALED_HEADER_BYTES = MIB
FILES_PER_DIRECTORY = 1_000_000
REASONS = 1000  # in one refusal; the rest are counted
