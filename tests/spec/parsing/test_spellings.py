"""One campaign, however it is saved or typed, is one experiment."""

import codecs
import json
import unicodedata

import pytest

from orchestrator.errors import SpecError

PLAIN = """\
campaign: café
cluster: local
code: null
command: train --lr {{params.lr}}
launch: node
until: 10000
seeds: [7]
resources: {time: 1h30m, memory: 1536M}
checkpoints: {every: auto, keep: all}
stop: {margin: auto, by: "signal:USR1"}
policy: {hang_after: never, on_mismatch: warn}
arms:
  模型 é: {params: {lr: 0.001}}
"""
SAVED = {
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "a byte order mark": codecs.BOM_UTF8 + PLAIN.encode(),
    "UTF-16": PLAIN.encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", PLAIN).encode(),
    "comments": ("---\n" + PLAIN.replace("\n", "  # why\n\n")).strip().encode(),
}
TYPED = [
    *(("10000", other) for other in ("10_000", "1e4", "'10000'", "'1e4'", "10000.0")),
    *(("1h30m", other) for other in ("90", "1.5 H", "'01:30:00'", "1 hour 30 minutes", "90\xa0min", "\uff19\uff10m")),
    *(("1536M", other) for other in ("1.5g", "1.5 GiB", "1536")),
    *(("[7]", other) for other in ("7", "['7']", "[7.0]", "[007]")),
    *((word, word.title()) for word in ("auto", "all", "never", "warn", "node", "signal:USR1")),
    ("0.001", "1e-3"),
]


def test_it_is_the_same_however_it_is_saved_or_typed(arms, lab):
    def resolved(data):
        lab.file.write_bytes(data)
        # A command gets a param as it was typed, so that alone may differ.
        return {name: {**spec.stored(), "spellings": None} for name, spec in arms(None).items()}

    expected = resolved(PLAIN.encode())
    forms = {
        **SAVED,
        **{new: PLAIN.replace(f" {old}", f" {new}").replace(f'"{old}', f'"{new}').encode() for old, new in TYPED},
    }

    assert PLAIN.encode() not in forms.values()
    assert [name for name, data in forms.items() if resolved(data) != expected] == []


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("10000", "10,000", 6, "could be read in two ways"),
        ("1h30m", "'1,5h'", 8, "could be read in two ways"),
        ("lr: 0.001", "lr:0.001", 13, "needs a space after its colon"),
        ("lr: 0.001", "lr: 0,001", 13, "a comma ends a value"),
        ("1536M", "1,5G", 8, "a comma ends a value"),
        ("memory: 1536M", "memroy: ", 8, "Did you mean memory?"),
        ("launch: node", "lr:", 5, "belongs under `params`"),
        ("memory: 1536M", "gpus: 'a100:2'", 8, "gpu_type"),
        ("train --lr", "train\xa0--lr", 4, "non-breaking"),
        ("--lr", "\u2013lr", 4, "a dash where"),
        ("--lr", "--note \u201cnew\u201d --lr", 4, "curly quote"),
    ],
)
def test_what_is_ambiguous_is_named_with_its_line(lab, arms, old, new, line, cause):
    with pytest.raises(SpecError) as caught:
        arms(PLAIN.replace(old, new))
    said = str(caught.value)
    assert (said.startswith(f"{lab.file}:{line}: "), cause in said) == (True, True)


def test_odd_characters_in_quotes_are_meant(arms):
    assert arms(PLAIN.replace("--lr", "--note '\u201ca\xa0\u2013b\u201d' --lr"))


def test_errors_of_different_kinds_are_shown_together(lab):
    lab.write("campaign.yaml", PLAIN + "  b: {untl: 5}\n  c: {params: {lr: 1}, inputs: {data: nowhere}}\n")
    lines = lab.submit(expect=2).err.splitlines()
    assert [line.split(":")[1] for line in lines] == ["4", "14", "15"]


def test_no_error_hides_the_others(lab):
    lines = ["cluster: nowhere", "seeds: 1,2", "until: soon", "code: lost", "inputs: {a: lost}", "comand: x"]
    lab.write("campaign.yaml", "\n".join([*lines, "campaign: c", "arms: {a: {}}"]))
    assert [line.split(":")[1] for line in lab.submit(expect=2).err.splitlines()] == list("123456")


@pytest.mark.service
@pytest.mark.slow
def test_neither_locale_nor_time_zone_changes_what_is_recorded(lab, monkeypatch):
    lab.write("campaign.yaml", PLAIN)
    lab.submit("--hold")
    name = unicodedata.normalize("NFD", "café/模型 é")
    before = lab.show(name)
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("TZ", "Asia/Kathmandu")

    assert "Nothing is new" in lab.process("submit", lab.file).out
    assert json.loads(lab.process("show", name, "--json").out) == before
