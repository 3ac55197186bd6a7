"""Run a small network on sealed weights, on a mock GPU, while a hostile host watches.

    python examples/private_inference.py

Everything is simulated on this computer, in a temporary folder.
"""

import tempfile
from pathlib import Path

import numpy as np

from keyvouch.gpu import ChannelTampered, Gpu, Handle
from keyvouch.testing import HostileHost, Sandbox

SIZES = (784, 256, 64, 10)
LAYERS = range(len(SIZES) - 1)
CANARY_BYTES = 16


def make_weights(random: np.random.Generator) -> dict[str, np.ndarray]:
    weights = {}
    for layer in LAYERS:
        inputs, outputs = SIZES[layer : layer + 2]
        weights[f"{layer}.weight"] = random.standard_normal((inputs, outputs), np.float32) / 16
        weights[f"{layer}.bias"] = random.standard_normal(outputs, np.float32)
    return weights


def run_on_gpu(gpu: Gpu, weights: dict[str, Handle], batch: np.ndarray) -> np.ndarray:
    values = gpu.upload(batch)
    for layer in LAYERS:
        values = gpu.relu(values) if layer else values
        values = gpu.add(gpu.matmul(values, weights[f"{layer}.weight"]), weights[f"{layer}.bias"])
    return gpu.download(values)


def run_in_numpy(weights: dict[str, np.ndarray], values: np.ndarray) -> np.ndarray:
    for layer in LAYERS:
        values = np.maximum(values, 0) if layer else values
        values = values @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]
    return values


def canaries(array: np.ndarray) -> list[bytes]:
    """Some bytes from its start, its middle and its end."""
    raw = array.tobytes()
    return [raw[at : at + CANARY_BYTES] for at in (0, len(raw) // 2, len(raw) - CANARY_BYTES)]


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    weights, batch = make_weights(random), random.standard_normal((32, SIZES[0]), np.float32)
    model = folder / "model.sealed"

    with Sandbox(folder / "sandbox") as sandbox, HostileHost(sandbox) as host:
        key = sandbox.create_key("dev/classifier")
        with sandbox.attest([key]) as training:
            training.save_safetensors(weights, model)

        with host.attest([key]) as job:
            gpu = job.gpus[0]
            result = run_on_gpu(gpu, gpu.load_safetensors(model), batch)

            host.attack("flip")
            try:
                gpu.upload(batch)
            except ChannelTampered as error:
                print(f"The host flipped one bit, and was caught: {error}")
            else:
                raise SystemExit("the flipped bit went unnoticed")

    if not np.array_equal(result, run_in_numpy(weights, batch)):
        raise SystemExit("the GPU's result differs from NumPy's")
    print(f"The GPU's {result.shape} result equals NumPy's.")

    secrets = [each for array in (*weights.values(), batch, result) for each in canaries(array)]
    if any(map(host.saw, secrets)):
        raise SystemExit("the host saw plaintext")
    size = sum(len(buffer.data) for buffer in host.buffers)
    print(f"The host recorded {size:,} bytes, and none of {len(secrets)} canaries is in them.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
