"""The reference describes all there is, and agrees with the code."""

import re

import pytest

from manual import reference
from manual.pages import PAGES
from orchestrator.model.records import Outcome, State


def unmentioned(words, *pages):
    text = "".join(PAGES[name] for name in pages)
    return sorted({word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)})


def test_every_key_and_setting_has_a_description():
    assert {"resources.time", "inputs.NAME.check", "trainer.data.shuffle", "seeds"} <= reference.keys().keys()
    assert [key for key, schema in reference.keys().items() if not schema.get("description")] == []
    assert [name for name, field in reference.variables().items() if not field.description] == []


def test_every_verb_has_help_with_an_example_and_every_option_has_help():
    commands = dict(reference.commands())
    assert [words for words, command in commands.items() if "\n\nExample: trainonce" not in (command.help or "")] == []
    assert [(words, each.name) for words, command in commands.items() for each in command.params if not each.help] == []


@pytest.mark.parametrize("name", ["commands.md", "keys.md", "settings.md"])
def test_a_generated_page_is_up_to_date(name):
    assert PAGES[f"reference/{name}"] == reference.pages()[name], "Run `make reference`."


def test_every_state_and_outcome_is_explained():
    assert unmentioned([*State, *Outcome], "reference/jobs.md") == []


def test_every_route_is_listed(app):
    routes = (path.rpartition("/")[2] for path in app.openapi()["paths"] if not path.endswith("}"))
    assert unmentioned(routes, "reference/api.md", "reference/service.md") == []
