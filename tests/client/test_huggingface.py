"""Tiny models, tokenizers and datasets, made here, sealed, and compared with the plain ones."""

import gzip
import json
import socket
import tempfile
from pathlib import Path

import pytest

from keyvouch import InputError, VerificationError, seal, unseal
from keyvouch.huggingface import load_dataset, load_model, load_tokenizer, save_model
from tests.client.sealing import DATA, MODEL, flip, job_with, plant, snapshot

pytestmark = pytest.mark.slow
CANARY = "canaryofthehub"
ROWS = [{"text": f"{CANARY} {number}", "label": number} for number in range(40)]


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture
def job():
    return job_with()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where the libraries keep caches and temporary files. They may reach no network."""
    import datasets

    def refuse(*address, **_):
        pytest.fail(f"looked up {address}")

    home = plant(tmp_path / "scratch", {})
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, home / name)
    return home


def leaks(folder):
    return [name for name, data in snapshot(folder).items() if CANARY.encode() in (data or b"")]


def sealed(plain):
    seal(plain, plain.with_suffix(".sealed"), keys=[MODEL])
    return plain.with_suffix(".sealed")


@pytest.fixture
def plain(transformers, tmp_path):
    folder = tmp_path / "model"
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, max_shard_size="20KB")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", CANARY]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.chat_template = {"default": "{{ messages[0].content }}!", "brief": CANARY}
    tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def test_a_sharded_model_is_the_plain_one(transformers, job, plain):
    import torch

    assert len(list(plain.glob("*.safetensors"))) > 1
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain)
    folder, tokens = sealed(plain), torch.tensor([[1, 2, 3]])
    for model_class in (transformers.AutoModelForCausalLM, transformers.GPT2LMHeadModel):
        model = load_model(job, folder, model_class)
        assert torch.equal(model(tokens).logits, expected(tokens).logits)
        assert model.generation_config.max_new_tokens == 7
        assert model.lm_head.weight is model.transformer.wte.weight
    assert type(load_model(job, folder)) is transformers.GPT2Model


def test_the_model_keeps_the_decrypted_tensors_and_copies_none(job, plain, monkeypatch):
    addresses, load = set(), job.load_safetensors

    def recording(*args, **options):
        tensors = load(*args, **options)
        addresses.update(tensor.data_ptr() for tensor in tensors.values())
        return tensors

    monkeypatch.setattr(job, "load_safetensors", recording)
    assert {each.data_ptr() for each in load_model(job, sealed(plain)).parameters()} == addresses


def test_options_reach_the_config_and_the_model(transformers, plain):
    import torch

    job, classifier = job_with(MODEL, DATA), transformers.AutoModelForSequenceClassification
    options = {"num_labels": 5, "dtype": torch.bfloat16, "attn_implementation": "eager"}
    model = load_model(job, sealed(plain), classifier, keys=["acme/gpt2"], **options)
    assert (model.score.out_features, model.dtype) == (5, torch.bfloat16)
    assert model.config._attn_implementation == "eager"


def test_an_older_model_keeps_generation_settings_in_its_config(transformers, job, plain):
    (plain / "generation_config.json").unlink()
    edit_config(plain, no_repeat_ngram_size=3)
    model = load_model(job, sealed(plain), transformers.AutoModelForCausalLM)
    assert model.generation_config.no_repeat_ngram_size == 3


def test_a_saved_model_unseals_to_an_ordinary_one(transformers, job, plain, tmp_path, scratch):
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    model.config.note = CANARY
    info = save_model(job, model, tmp_path / "out")
    assert not leaks(tmp_path / "out")
    assert not snapshot(scratch)
    unseal(tmp_path / "out", tmp_path / "open", keys=[MODEL], id=info.id)
    for again in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "open"),
        load_model(job, tmp_path / "out", transformers.AutoModelForCausalLM),
    ):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert (again.config.note, again.generation_config.max_new_tokens) == (CANARY, 7)
    with pytest.raises(InputError, match="already exists"):
        save_model(job, model, tmp_path / "out")


def test_a_tokenizer_keeps_its_tokens_and_templates(transformers, job, plain, scratch, monkeypatch):
    real, seen = transformers.AutoTokenizer.from_pretrained, []
    expected = real(plain)

    def looking(view, **options):
        seen.extend(path for path in scratch.rglob("*") if not path.is_dir())
        assert all(str(path.resolve()).startswith("/memfd:") for path in seen)
        return real(view, **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", looking)
    tokenizer = load_tokenizer(job, sealed(plain))
    text = f"hello <tool> {CANARY}"
    assert tokenizer(text).input_ids == expected(text).input_ids == [2, 5, 7, 6, 3]
    assert tokenizer.all_special_tokens == expected.all_special_tokens
    assert tokenizer.chat_template == expected.chat_template
    assert tokenizer.chat_template["brief"] == CANARY
    assert seen
    assert not snapshot(scratch)


def test_code_that_the_folder_names_is_never_run(job, plain, tmp_path):
    (plain / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    edit_config(plain, auto_map=auto_map, attn_implementation="someone/kernel")
    folder = sealed(plain)
    assert load_model(job, folder).config._attn_implementation == "sdpa"
    for option in ("trust_remote_code", "offload_folder"):
        with pytest.raises(InputError, match=f"{option}= does not work"):
            load_model(job, folder, **{option: "yes"})
    assert not (tmp_path / "ran").exists()


def test_a_damaged_or_incomplete_folder_is_refused_by_name(job, plain, tmp_path):
    only_config = {"config.json": (plain / "config.json").read_bytes()}
    with pytest.raises(InputError, match="holds no tokenizer"):
        load_tokenizer(job, sealed(plant(tmp_path / "bare", only_config)))
    with pytest.raises(InputError, match=r"holds no config\.json"):
        load_model(job, sealed(plant(tmp_path / "other", {"a": b""})))
    folder = sealed(plain)
    flip(folder / "generation_config.json", -1)
    with pytest.raises(VerificationError, match=r"generation_config\.json is altered"):
        load_model(job, folder)


@pytest.fixture(params=["parquet", "jsonl", "jsonl.gz"])
def data(request, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = plant(tmp_path / "data [1]", {"README.md": b"about"})
    for part in range(4):
        rows, path = ROWS[part * 10 :][:10], folder / f"{part}.{request.param}"
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, 5)
        else:
            path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)
    return sealed(folder)


def test_a_dataset_in_memory_is_never_cached(job, data, scratch):
    dataset = load_dataset(job, data)
    assert dataset.to_list() == ROWS
    changed = dataset.map(lambda row: {"more": row["text"]}).filter(lambda row: row["label"] > 9)
    assert len(changed.shuffle(0).flatten_indices()) == 30
    assert not leaks(scratch)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_share_out_a_stream(job, data, scratch):
    from torch.utils.data import DataLoader

    stream = load_dataset(job, data, streaming=True).shuffle(seed=0, buffer_size=8)
    loader = DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context="fork")
    rows = list(loader)
    assert rows != ROWS
    assert sorted(rows, key=lambda row: row["label"]) == ROWS
    assert not leaks(scratch)


def test_datasets_itself_streams_but_may_not_cache(job, tmp_path, scratch, monkeypatch):
    import datasets

    from keyvouch.filesystem import SealedFileSystem

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    plain = plant(tmp_path / "data", {"a.jsonl": json.dumps(ROWS[0]).encode()})
    options = {
        "data_files": f"keyvouch://{sealed(plain)}/*.jsonl",
        "storage_options": SealedFileSystem(job).options,
        "split": "train",
    }
    assert list(datasets.load_dataset("json", streaming=True, **options)) == ROWS[:1]
    for in_memory in (False, True):
        with pytest.raises(InputError, match=r"plaintext on disk.*huggingface\.load_dataset"):
            datasets.load_dataset("json", keep_in_memory=in_memory, **options)
    assert not leaks(scratch)
    datasets.load_dataset("json", data_files=str(plain / "a.jsonl"))
    assert leaks(scratch)


def test_a_dataset_is_one_kind_of_file(job, tmp_path):
    folder = sealed(plant(tmp_path / "data", {"a.csv": b"x\n1\n", "b.txt": b"one\ntwo\n"}))
    assert load_dataset(job, folder / "*.csv").to_list() == [{"x": 1}]
    assert list(load_dataset(job, Path(folder, "b.txt"))["text"]) == ["one", "two"]
    with pytest.raises(InputError, match="mixes csv and text"):
        load_dataset(job, folder)
    with pytest.raises(InputError, match="names no file"):
        load_dataset(job, folder / "*.parquet")


def test_splits_are_joined_only_on_request(job, tmp_path):
    folder = sealed(plant(tmp_path / "data", {"train/0.txt": b"a\n", "test-0.txt": b"b\n"}))
    with pytest.raises(InputError, match="holds the splits test, train"):
        load_dataset(job, folder)
    assert len(load_dataset(job, folder / "train")) == 1
    assert len(load_dataset(job, folder / "*")) == 2
