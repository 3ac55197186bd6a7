"""Seal distilgpt2, attest with 8 simulated GPUs, and generate text from the sealed weights.

Run `make example`, or install torch and transformers yourself. The model is a 350 MB download.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import logging

import keyvouch
from keyvouch.testing import Sandbox

KEY = "dev/distilgpt2"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
PROMPT = "The weights of this model were released only because"


def generate(model: GPT2LMHeadModel, tokenizer: Tokenizer) -> str:
    prompt = torch.tensor([tokenizer.encode(PROMPT).ids])
    tokens = model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=24,
        do_sample=False,
        no_repeat_ngram_size=2,
        pad_token_id=model.config.eos_token_id,
    )
    return tokenizer.decode(tokens[0].tolist())


def owner_seals(box: Sandbox, plain: Path, sealed: Path) -> None:
    box.create_key(KEY)  # with a policy drafted from the sandbox's machine
    with box.member() as owner:
        info = keyvouch.seal(plain, sealed, keys=owner.fetch_keys([KEY]))
    print(f"Sealed {info.files} files, {info.size:,} bytes, under {KEY}")


def job_generates(box: Sandbox, sealed: Path) -> str:
    # On a confidential VM this is just keyvouch.attest(keys=[KEY]).
    with keyvouch.attest(keys=[KEY], profile=box.profile, simulator=box.machine) as job:
        print(f"Attested with {box.machine.gpus} simulated GPUs: log entry {job.log_index}")
        with job.open(sealed / "config.json") as file:
            config = GPT2Config(**json.load(file))
        with job.open(sealed / "tokenizer.json") as file:
            tokenizer = Tokenizer.from_buffer(file.read())
        weights = job.load_safetensors(sealed / "model.safetensors", framework="pt")
    model = GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=weights)
    return generate(model, tokenizer)


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    plain = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=FILES))
    with tempfile.TemporaryDirectory() as work, Sandbox(Path(work, "box"), gpus=8) as box:
        sealed = Path(work, "distilgpt2.sealed")
        owner_seals(box, plain, sealed)
        from_sealed = job_generates(box, sealed)
    tokenizer = Tokenizer.from_file(str(plain / "tokenizer.json"))
    from_plain = generate(GPT2LMHeadModel.from_pretrained(plain), tokenizer)
    print(f"Sealed:   {from_sealed!r}\nUnsealed: {from_plain!r}")
    if from_sealed != from_plain:
        sys.exit("The two texts differ.")
    print("The two texts are the same.")


if __name__ == "__main__":
    main()
