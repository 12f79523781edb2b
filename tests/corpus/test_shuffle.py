import hashlib
import tracemalloc
from itertools import pairwise
from unittest import mock

import pytest

from orchestrator.corpus import prepare, shuffle, tokenizer

DOCUMENTS = [f"{number:04d}" for number in range(1000)]


@pytest.fixture
def corpus(bench):
    return bench.put("a.txt", "\n\n".join(DOCUMENTS))


def test_every_document_comes_out_once_and_both_sides_are_mixed(bench, corpus):
    prepared = bench.prepare(corpus, validation=0.2)
    train, validation = prepared.texts(), prepared.texts("validation")
    assert sorted(train + validation) == DOCUMENTS
    assert 150 < len(validation) < 250
    assert {document[1] for document in validation} == set("0123456789")
    for side in (train, validation):
        assert 0.4 < sum(first < second for first, second in pairwise(side)) / len(side) < 0.6


def test_the_seed_decides_the_order_and_the_validation_set(bench, corpus):
    first, again, other = (bench.prepare(corpus, "--seed", n, out=out, validation=0.1) for n, out in ("1a", "1b", "2c"))
    assert first.data() == again.data()
    assert len(set(first.texts("validation")) & set(other.texts("validation"))) < 30
    shared = set(first.texts()) & set(other.texts())
    assert [each for each in first.texts() if each in shared] != [each for each in other.texts() if each in shared]


def test_the_order_is_the_documented_one(bench, corpus):
    ranked = sorted(DOCUMENTS, key=lambda text: hashlib.sha256(f"rank/7/{int(text)}".encode()).digest())
    assert bench.prepare(corpus, "--seed", 7).texts() == ranked


def test_dealing_large_piles_again_changes_nothing(bench, corpus, monkeypatch):
    expected = bench.prepare(corpus, validation=0.1).data()
    monkeypatch.setattr(shuffle, "SORTED_AT_ONCE", 20)
    with mock.patch.object(shuffle, "_Piles", wraps=shuffle._Piles) as piles:
        assert bench.prepare(corpus, out="deep", validation=0.1).data() == expected
    assert {call.args[1] for call in piles.call_args_list} == {0, 1}


def test_copies_fall_on_one_side_but_not_next_to_each_other(bench, corpus):
    records = bench.put("b.jsonl", "".join(f'{{"text": "{document}"}}\n' for document in DOCUMENTS))
    prepared = bench.prepare(corpus, records, validation=0.3)
    train, validation = prepared.texts(), prepared.texts("validation")
    assert sorted(train + validation) == sorted(DOCUMENTS * 2)
    assert len(validation) > 400
    assert not set(train) & set(validation)
    assert sum(first == second for first, second in pairwise(train)) < 10


@pytest.mark.parametrize("fraction", [1e-9, 0.999999])
def test_neither_side_is_left_empty(bench, fraction):
    prepared = bench.prepare(bench.put("a.txt", "a\n\nb"), validation=fraction)
    assert sorted([prepared.texts(), prepared.texts("validation")]) == [["a"], ["b"]]


def test_one_distinct_document_cannot_be_divided(bench):
    assert "--split line" in bench.refused(bench.put("a.txt", "a\n\na"), validation=0.1)


@pytest.mark.parametrize("fraction", [-0.1, 1, "nan"])
def test_the_fraction_must_be_one(bench, corpus, fraction):
    assert "is not a fraction" in bench.refused(corpus, validation=fraction)


@pytest.mark.slow
@pytest.mark.parametrize("between", ["", "\n", "\n\n"], ids=["one line", "one document", "many documents"])
def test_memory_does_not_grow_with_the_text(bench, monkeypatch, between):
    monkeypatch.setattr(tokenizer, "BATCH", 50_000)
    monkeypatch.setattr(prepare, "_SAMPLE", 50_000)
    monkeypatch.setattr(shuffle, "_BLOCK", 50_000)

    def peak(parts, out):
        path = bench.put("a.txt", ("word " * 1000 + between) * parts)
        tracemalloc.start()
        try:
            assert bench.prepare(path, out=out).manifest["files"]["train.bin"]["tokens"] > 5000 * parts
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1, "imports")
    assert peak(700, "large") < peak(300, "small") + 1_000_000  # of 2 MB more text
