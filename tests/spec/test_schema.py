import jsonschema_rs
import pytest
from manual.pages import CHECKOUT, blocks
from ruamel.yaml import YAML


@pytest.fixture
def faults(lab):
    validator = jsonschema_rs.validator_for(YAML(typ="safe").load(lab.cli("schema").out))
    return lambda text: [error.message for error in validator.iter_errors(YAML(typ="safe").load(text))]


def test_every_campaign_in_the_examples_and_the_manual_fits(faults):
    files = [path.read_text() for path in CHECKOUT.glob("examples/*/campaign.yaml")]
    shown = [block for block in blocks("yaml") if "campaign:" in block]

    assert min(len(files), len(shown)) >= 5
    assert [fault for text in (*files, *shown) for fault in faults(text)] == []


@pytest.mark.parametrize(
    "text",
    ["resourses: {}", "arms: {a: {resources: {gpu: 2}}}", "arms: {a: {campaign: c}}", "trainer: {data: [{pth: x}]}"],
)
def test_an_unknown_key_does_not(faults, text):
    assert faults(text)


def test_nor_does_a_wrong_word_or_kind(faults):
    assert [bool(faults(text)) for text in ("launch: nod", "seed: true", "launch: RANK")] == [True, True, False]
