"""A rendered file is read back with the libraries that scripts use."""

import json
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from orchestrator.model.placeholders import param_values
from orchestrator.model.rendering import render

TEXT = st.one_of(
    st.text(st.sampled_from(list(" '\"\\:#,-[]{}&*!|>%@`=.\n\t\r\x00\x7f\x85\u2028\ufeffé😀x1")), max_size=8),
    st.sampled_from(["no", "On", "null", "~", "1e5", "0123", "1_000", "12:30", "2024-01-02", ".inf", "e3", "/a b"]),
)
SCALARS = st.one_of(
    TEXT, st.booleans(), st.integers(-(10**15), 10**15), st.floats(allow_nan=False, allow_infinity=False)
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2))
YAML_FILE = """\
# it's {{params.text}}
whole: {{params.value}}  # {{params.text}}
flow: [1, {{ params.value }}]
bare: a{{params.text}}b
single: 'it''s {{params.text}}'
double: "\\t{{params.text}}"
block: |
  a{{params.text}}b
last: 1
"""
JSON_FILE = """{"whole":{{params.value}}, "flow": [1, {{params.value}}], "bare": "a{{params.text}}b",
"single": "it's {{params.text}}", "double": "\\t{{params.text}}", "block": "a{{params.text}}b\\n", "last": 1}"""
TOML_FILE = """\
# it's {{params.text}}
whole = {{params.value}}
flow = [1, {{params.value}}]
bare = 'a{{params.text}}b'
single = \'\'\'it's {{params.text}}\'\'\'
double = "\\t{{params.text}}"
block = \"\"\"
a{{params.text}}b
\"\"\"
last = 1
"""


@pytest.mark.parametrize(
    ("name", "template", "load"),
    [
        ("a.yaml", YAML_FILE, yaml.safe_load),
        ("a.yml.in", YAML_FILE, lambda text: YAML(typ="safe", pure=True).load(text)),
        ("a.JSON", JSON_FILE, json.loads),
        ("a.toml", TOML_FILE, tomllib.loads),
    ],
    ids=["YAML 1.1", "YAML 1.2", "JSON", "TOML"],
)
@settings(max_examples=120)
@given(value=VALUES, text=TEXT)
def test_each_value_keeps_its_type_and_stays_one_value(name, template, load, value, text):
    loaded = load(render(template, name, param_values({"value": value, "text": text}, {})))
    texts = {"bare": f"a{text}b", "single": f"it's {text}", "double": f"\t{text}", "block": f"a{text}b\n"}
    assert repr(loaded) == repr({"whole": value, "flow": [1, value], **texts, "last": 1})


def test_numbers_as_people_type_them_are_numbers_and_in_text_they_keep_their_spelling():
    values = param_values({"lr": 1e-5, "n": 4, "ver": 3.1}, {"params.lr": "1e-5", "params.ver": "3.10"})
    template = (
        "lr: {{params.lr}}\nsmall: 1e-{{params.n}}\nname: py{{params.ver}}\nver: '{{params.ver}}'\nat: {{checkpoint}}"
    )
    loaded = yaml.safe_load(render(template, "a.yaml", {**values, "checkpoint": ""}))
    assert loaded == {"lr": 1e-5, "small": 1e-4, "name": "py3.10", "ver": "3.10", "at": None}
    assert render("lr={{params.lr}} {{params.ver}}", "a.ini", values) == "lr=1e-5 3.10"


def test_a_version_keeps_its_last_zero_and_a_commit_its_first():
    values = param_values(
        {"ver": 3.1, "rev": 123, "all": [7]}, {"params.ver": "3.10", "params.rev": "0123", "params.all.0": "007"}
    )
    assert render("[{{params.ver}}, {{params.rev}}, {{params.all}}]", "a.json", values) == '[3.10, "0123", ["007"]]'


def test_a_placeholder_may_be_part_of_a_key():
    template = '[runs.{{arm}}]\n{{arm}}.lr = 1\nbraces = "{{"{{"}}"'
    assert tomllib.loads(render(template, "a.toml", {"arm": "a.1"})) == {
        "runs": {"a.1": {"a.1": {"lr": 1}, "braces": "{{"}}
    }
