"""CryptoTensors, driven from its own environment: one command a line, one reply when done."""

import base64
import os
import sys

import cryptotensors
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptotensors.numpy import load_file, save_file


def text(data):
    return base64.b64encode(data).decode()


signer = Ed25519PrivateKey.generate()
encryption = {"kty": "oct", "alg": "aes256gcm", "kid": "data", "k": text(os.urandom(32))}
signing = {
    "kty": "okp",
    "alg": "ed25519",
    "kid": "signer",
    "d": text(signer.private_bytes_raw()),
    "x": text(signer.public_key().public_bytes_raw()),
}
cryptotensors.register_direct_key_provider(keys=[encryption, signing])

model = {}
for line in sys.stdin:
    command, argument = line.rstrip("\n").split(" ", 1)
    if command == "make":
        count, size = map(int, argument.split())
        model = {f"layer.{i}": np.full(size // 4, i, np.float32) for i in range(count)}
    elif command == "load":
        for array in load_file(argument).values():
            array[::1024].sum()  # touch every page
    else:
        save_file(model, argument, config={"enc_key": encryption, "sign_key": signing})
        if command == "save-and-sync":
            with open(argument, "rb") as file:  # noqa: PTH123
                os.fsync(file.fileno())
    print("done", flush=True)
