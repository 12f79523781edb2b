import gzip
import hashlib
import os

import pytest

from orchestrator.corpus import documents

TEXT = "one\n  two\n\n \t\nthrée\n\nfour"
RECORDS = '{"text": "one\\n\\ntwo", "id": 1}\n{"text": " "}\n{"text": "thrée\u2028"}\n'
SAVED = {
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old-mac": lambda text: text.replace("\n", "\r"),
    "marked": lambda text: "\ufeff" + text,
    "padded": lambda text: f"\n\n{text}\n\n\n",
    "unended": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize(
    ("split", "expected"),
    [("blank", ["four", "one\n  two", "thrée"]), ("line", ["  two", "four", "one", "thrée"]), ("file", [TEXT])],
)
@pytest.mark.parametrize("fragment", [4, 5, 1000])
def test_text_is_split_as_asked_wherever_its_reads_end(bench, monkeypatch, split, expected, fragment):
    monkeypatch.setattr(documents, "FRAGMENT", fragment)
    assert sorted(bench.prepare(bench.put("a.txt", f"\n{TEXT}\n\n"), "--split", split).texts()) == expected


def test_each_record_with_text_is_a_document(bench):
    assert sorted(bench.prepare(bench.put("a.jsonl", RECORDS)).texts()) == ["one\n\ntwo", "thrée\u2028"]
    other = bench.put("b.jsonl", '{"text": "no", "body": "yes"}')
    assert bench.prepare(other, "--field", "body", out="other").texts() == ["yes"]


@pytest.mark.parametrize(("name", "text"), [("a.txt", TEXT), ("a.jsonl", RECORDS)])
def test_how_a_file_was_saved_changes_nothing(bench, name, text):
    expected = bench.prepare(bench.put(name, text)).data()
    assert expected[0]
    for how, save in SAVED.items():
        assert bench.prepare(bench.put(name, save(text)), out=how).data() == expected, how
    assert bench.prepare(bench.put(f"{name}.gz", gzip.compress(text.encode())), out="gz").data() == expected


def test_a_folder_gives_each_of_its_data_files_once(bench, caplog):
    packed = bench.put("in/sub/a.json.gz", gzip.compress(b'{"text": "packed"}'))
    plain = bench.put("in/b.txt", "plain")
    for name in ("README.md", "info.json", ".cache/c.txt", "._b.txt"):
        bench.put(f"in/{name}", "no")
    prepared = bench.prepare(plain.parent, plain)
    assert sorted(prepared.texts()) == ["packed", "plain"]
    assert [(each["path"], each["sha256"], each["documents"]) for each in prepared.manifest["sources"]] == [
        (str(path), hashlib.sha256(path.read_bytes()).hexdigest(), 1) for path in (plain, packed)
    ]
    assert "Left out 2 of the files" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', ":3: this is not JSON"),
        ("a.jsonl", b'{"body": "a"}', ":1: this record has no field 'text'"),
        ("a.jsonl", b'{"text": null}', ":1: the field 'text' is null"),
        ("a.jsonl", b'[{"text": "a"}]', ":1: this is a list"),
        ("a.jsonl", b'{"text": "\\ud800"}', ":1: the field 'text' has half of a surrogate pair"),
        ("a.jsonl", b"[" * 100_000, ":1: this record is nested too deeply"),
        ("a.txt", b"a" * 100_000 + b"\ncaf\xe9\n", ":2: this line is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), ":1: this line has a NUL byte"),
        ("a.jsonl", RECORDS.encode("utf-16"), ":1: this line is not UTF-8"),
        ("a.txt", gzip.compress(b"a"), ":1: this is gzip data"),
        ("a.txt.gz", b"plain", ":1: the gzip data is damaged"),
        ("a.txt.gz", gzip.compress(b"a\nb\n")[:-4], ":3: the gzip data is damaged"),
        ("a.jsonl.zst", b"", " is in a format that is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(bench, name, content, message):
    path = bench.put(name, content)
    assert f"{path}{message}" in bench.refused(path)


def test_a_bad_line_after_much_was_written_leaves_nothing(bench):
    good, bad = bench.put("a.txt", "a document\n\n" * 5000), bench.put("b.txt", b"\xff")
    said = bench.refused(good, bad)
    assert "Tokenizing" in said
    assert f"{bad}:1:" in said


def test_a_record_too_long_to_hold_is_refused(bench, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_RECORD", 13)
    assert ":2: this record has over 13" in bench.refused(bench.put("a.jsonl", '{"text": "a"}\n{"text": "ab"}\n'))


def test_inputs_with_nothing_to_read_are_refused(bench):
    os.mkfifo(bench.notes / "pipe")
    assert "not a plain file" in bench.refused(bench.notes / "pipe")
    assert "does not exist" in bench.refused(bench.notes / "lost.txt")
    assert "has no file that ends in .txt" in bench.refused(bench.notes)
    assert "have no text" in bench.refused(bench.put("a.txt", "\n \n"), bench.put("b.txt", ""))
