"""Writes the manual's pages of commands, keys and settings from the descriptions in the code: `make reference`."""

import json
import textwrap
from enum import Enum
from inspect import cleandoc
from pathlib import Path

import typer

from orchestrator.cli.main import app
from orchestrator.model.fields import format_duration
from orchestrator.service.settings import InstallationSettings
from orchestrator.spec.schema import campaign_schema

FOLDER = Path(__file__).parents[2] / "docs/reference"
COMMANDS_OPENING = """\
# Commands

{about}

A command works straight on the database, and on any [clusters over SSH](ssh.md#verbs). It first brings the arms
that it shows up to date. With
[`TRAINONCE_URL`](settings.md) it talks to the service instead. Errors are plain text on standard error, even with
`--json`. Every verb has `--help`, and `trainonce --version` prints the version.

An arm's name without its `-sN` means all its seeds, and without its grid's values all of those. `show --json` prints
one object, or a list if the name means several arms.
"""
KEYS_OPENING = """\
# Keys

These are the keys of [the campaign file](campaign-file.md). A dot stands for nesting, so `resources.time` is written
`resources: {time: 24h}` in the file and `--set resources.time=24h` on the command line.

Your editor can show these descriptions and complete the keys. Run `trainonce schema > campaign.schema.json`, and begin
the file with `# yaml-language-server: $schema=campaign.schema.json`.
"""
SETTINGS_OPENING = """\
# Settings

These environment variables configure an installation. [Jobs](jobs.md#the-commands-environment) lists those that a job
sets for your command.
"""
# The keys with a section of their own, and where the manual says more about them.
SECTIONS = {
    "resources": "[how options reach Slurm](clusters.md#options)",
    "checkpoints": "[the cadence and retention](checkpoints.md#how-often-to-save)",
    "stop": "[when a job stops](jobs.md#when-a-job-stops)",
    "watch": "[scripts with no hook](scripts-with-no-hook.md#the-log)",
    "evaluate": "[the rules for evaluations](campaigns.md#evaluations)",
    "policy": "[what happens at each fault](guarantees.md#what-happens-when)",
    "trainer": "[the built-in trainer](trainer.md)",
}


def commands(command=None, words=("trainonce",)):
    """Each command and group of commands, by the words that call it."""
    command = command or typer.main.get_command(app)
    yield words, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, name))


def keys():
    """Each key of the campaign file with its schema, by its dotted path. What repeats other keys is listed once."""
    schema = campaign_schema()
    top = {name: schema["$defs"].get(name, value) for name, value in schema["properties"].items()}
    return dict(_keys({"properties": top}, ""))


def _keys(schema, path):
    for form in schema.get("anyOf", [schema]):
        for name, value in form.get("properties", {}).items():
            yield f"{path}{name}", value
            if f"{path}{name}" not in ("arms", "after.resources", "evaluate.resources", "resources.alternatives"):
                yield from _keys(value, f"{path}{name}.")
        if named := form.get("additionalProperties"):
            yield from _keys(named, f"{path}NAME.")


def variables():
    return {f"TRAINONCE_{name.upper()}": field for name, field in InstallationSettings.model_fields.items()}


def _entry(name, text, default=None):
    shown = "" if default is None else f" (default `{default if isinstance(default, str) else json.dumps(default)}`)"
    return textwrap.fill(
        f"- `{name}`{shown}: {text}", 120, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )


def _help(command):
    paragraphs = cleandoc(command.help).split("\n\n")
    examples = [each.removeprefix("Example: ") for each in paragraphs if each.startswith("Example: ")]
    return " ".join(each for each in paragraphs if not each.startswith("Example: ")), examples


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar + "..." * (parameter.nargs != 1)
    if isinstance(parameter.default, Enum):
        return f"{parameter.opts[0]} {'|'.join(type(parameter.default))}"
    value = parameter.metavar or ("N" if parameter.min is not None else parameter.name.upper())
    return ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {value}")


def _verb(words, command):
    about, examples = _help(command)
    usage = [
        _spelling(each) if each.required else f"[{_spelling(each)}]"
        for each in command.params
        if each.required or each.param_type_name == "argument"
    ]
    entries = [
        _entry(
            _spelling(each),
            each.help + " It may be repeated." * each.multiple,
            None if each.default is None or each.default is False else str(each.default),
        )
        for each in command.params
    ]
    return [
        f"## {' '.join(words[1:])}",
        f"`{' '.join((*words, *usage))}`",
        textwrap.fill(about, 120),
        "\n".join(entries),
        *(f"```sh\n{example}\n```" for example in examples),
    ]


def _commands_page():
    (_, top), *rest = commands()
    verbs = [(words, command) for words, command in rest if not hasattr(command, "commands")]
    index = ", ".join(f"[{' '.join(words[1:])}](#{'-'.join(words[1:])})" for words, _ in verbs)
    sections = (part for verb in verbs for part in _verb(*verb))
    return [COMMANDS_OPENING.format(about=_help(top)[0]), textwrap.fill(index, 120, break_on_hyphens=False), *sections]


def _keys_page():
    every = {"campaign": None, "arms": None, **keys()}  # the required ones first
    entries = {name: [] for name in ("", *SECTIONS)}
    for key, schema in every.items():
        if key not in SECTIONS:
            section = entries.get(key.partition(".")[0], entries[""])
            section.append(_entry(key, schema["description"], schema.get("default")))
    parts = [KEYS_OPENING, "## General", "\n".join(entries[""])]
    for name, more in SECTIONS.items():
        parts += [f"## {name}", f"{every[name]['description']}\nSee also {more}.", "\n".join(entries[name])]
    return parts


def _settings_page():
    def default(field):
        plain = field.default if type(field.default) in (str, int) else None
        return format_duration(field.default) if type(field.default) is float else plain or None

    return [
        SETTINGS_OPENING,
        "\n".join(_entry(name, field.description, default(field)) for name, field in variables().items()),
    ]


def pages():
    note = "<!-- `make reference` writes this page from the descriptions in the code. Edit those instead. -->"
    written = {"commands.md": _commands_page(), "keys.md": _keys_page(), "settings.md": _settings_page()}
    return {
        name: "\n\n".join(part.strip() for part in (note, *parts) if part) + "\n" for name, parts in written.items()
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
