import hashlib
import json
import random
import sys

import pytest

from orchestrator.corpus import tokenizer

TEXT = " ".join(random.Random(0).choices(["the", "cat", "sat,", "on\na", "mat.", " naïve", "12"], k=3000)).strip()


@pytest.fixture
def tiny(bench, tokenizers):
    """A folder with a byte-level BPE, as GPT-2 has."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return save(bench, tokenizers, model)


def save(bench, tokenizers, model):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>", "</s>"], show_progress=False)
    model.train_from_iterator(TEXT.split("\n"), trainer)
    bench.put("tiny/tokenizer_config.json", '{"eos_token": "</s>"}')
    return bench.put("tiny/tokenizer.json", model.to_str()).parent


def ids(tokenizers, folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("kind", ["byte level", "start mark"])
def test_a_long_document_gets_the_tokens_it_would_get_whole(bench, tokenizers, tiny, monkeypatch, kind):
    if kind == "start mark":  # as Llama 2 has
        model = tokenizers.Tokenizer(tokenizers.models.BPE())
        model.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        model.normalizer = tokenizers.normalizers.Sequence(steps)
        save(bench, tokenizers, model)
    monkeypatch.setattr(tokenizer, "PIECE", 200)
    assert bench.prepare(bench.put("a.txt", TEXT), tokenizer=tiny).ids() == [*ids(tokenizers, tiny, TEXT), 1]


def test_a_cut_inside_a_word_loses_no_text(bench, tokenizers, tiny, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE", 100)
    *found, _ = bench.prepare(bench.put("a.txt", "cat" * 500), tokenizer=tiny).ids()
    model = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    assert "".join(map(model.id_to_token, found)) == "cat" * 500


def test_truncation_padding_and_dropout_in_the_file_are_ignored(bench, tokenizers, tiny):
    expected, model = ids(tokenizers, tiny, TEXT), tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    model.enable_truncation(8)
    model.enable_padding(length=50_000)
    model.model.dropout = 0.5
    model.save(str(tiny / "tokenizer.json"))
    assert bench.prepare(bench.put("a.txt", TEXT), tokenizer=tiny / "tokenizer.json").ids() == [*expected, 1]


@pytest.mark.slow
def test_the_number_of_threads_changes_nothing(bench, tiny, monkeypatch):
    path, digests = bench.put("a.txt", TEXT), []
    for threads in ("1", "5"):
        monkeypatch.setenv("RAYON_NUM_THREADS", threads)
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
        command = bench.command(path, "--split", "line", "--json", tokenizer=tiny, out=threads, validation=0.2)
        digests.append(json.loads(bench.process(*command).out)["files"])
    assert digests[0] == digests[1]
    assert digests[0]["validation.bin"]["documents"] > 20


@pytest.mark.parametrize(("highest", "dtype"), [(65535, "uint16"), (65536, "uint32")])
def test_the_highest_id_decides_the_width(bench, tokenizers, highest, dtype):
    words = {f"w{number}": number for number in range(highest + 1)}
    file = bench.put("tokenizer.json", tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).to_str())
    prepared = bench.prepare(bench.put("a.txt", f"w{highest}"), "--eos", "w1", tokenizer=file)
    assert (prepared.manifest["dtype"], prepared.manifest["vocabulary"]) == (dtype, highest + 1)
    assert prepared.ids() == [highest, 1]


def test_the_end_token_is_found_or_asked_for(bench, tiny):
    path = bench.put("a.txt", "cat")
    assert bench.prepare(path, "--eos", "<s>", tokenizer=tiny, out="given").ids()[-1] == 0
    assert "has no token '<end>'" in bench.refused(path, "--eos", "<end>", tokenizer=tiny)
    bench.put("tiny/tokenizer_config.json", "{}")
    assert "names no single end token" in bench.refused(path, tokenizer=tiny)
    bench.put("tiny/config.json", '{"eos_token_id": 5}')
    assert bench.prepare(path, tokenizer=tiny, out="config").ids()[-1] == 5
    bench.put("tiny/special_tokens_map.json", '{"eos_token": {"content": "<s>"}}')
    assert bench.prepare(path, tokenizer=tiny, out="map").ids()[-1] == 0


def test_a_hub_name_is_recorded_with_its_commit(bench, tiny, monkeypatch):
    from huggingface_hub import constants

    commit, repository = "c0" * 20, "hub/models--lab--tiny"
    bench.put(f"{repository}/refs/v1", commit)
    for file in tiny.iterdir():
        bench.put(f"{repository}/snapshots/{commit}/{file.name}", file.read_bytes())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(bench.project / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    path, digest = bench.put("a.txt", "cat"), hashlib.sha256((tiny / "tokenizer.json").read_bytes()).hexdigest()
    prepared = bench.prepare(path, "--revision", "v1", tokenizer="lab/tiny")
    assert prepared.manifest["tokenizer"] == {"name": "lab/tiny", "revision": commit, "sha256": digest}
    assert "tokenizer.json of lab/tiny at v2" in bench.refused(
        path, "--revision", "v2", tokenizer="lab/tiny", out="v2", expect=1
    )


def test_what_is_no_tokenizer_is_refused(bench, tiny):
    path = bench.put("a.txt", "cat")
    assert "is not a tokenizer" in bench.refused(path, tokenizer=path)
    assert "tokenizer.json does not exist" in bench.refused(path, tokenizer=bench.notes)
    assert "--revision is for" in bench.refused(path, "--revision", "main", tokenizer=tiny)
    assert "always 256" in bench.refused(path, "--eos", "x")


@pytest.mark.parametrize("library", ["tokenizers", "huggingface_hub"])
def test_only_bytes_works_without_the_libraries(bench, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    path = bench.put("a.txt", "é")
    assert "trainonce[hf]" in bench.refused(path, tokenizer="lab/tiny", expect=1)
    assert bench.prepare(path).data() == [b"\xc3\x00\xa9\x00\x00\x01", b""]
