"""Lists all that a program may rely on, one promise a line. `make surface` adds the new ones to surface.txt."""

import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import typer

import trainonce
from orchestrator import errors
from orchestrator.api.app import create_app
from orchestrator.api.client import Client
from orchestrator.cli.main import app
from orchestrator.model.placeholders import PER_ALLOCATION
from orchestrator.service import backend, bodies
from orchestrator.service.settings import Settings
from orchestrator.spec.schema import campaign_schema

KEPT = Path(__file__).with_name("surface.txt")


def commands(command=None, words=("trainonce",)):
    command = command or typer.main.get_command(app)
    yield words, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, name))


def campaign_keys(schema=None, path=""):
    if schema is None:
        whole = campaign_schema()
        schema = {"properties": {**whole["$defs"], "include": {}, "arms": {}}}
    for form in schema.get("anyOf", [schema]):
        for name, value in form.get("properties", {}).items():
            yield f"{path}{name}", value
            yield from campaign_keys(value, f"{path}{name}.")
        for inner in (form.get("items"), form.get("additionalProperties")):
            yield from campaign_keys(inner, path) if inner else ()


def openapi():
    return create_app(mock.Mock(), "token").openapi()


def _command_line():
    for words, command in commands():
        name = " ".join(words)
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield f"{name} requires {[each.name for each in command.params if each.required]}"
        yield from (f"{name} argument {n}: {each.name}" for n, each in enumerate(arguments))
        for option in (each for each in command.params if each not in arguments):
            yield from (f"{name} {flag}{'' if option.is_flag else ' VALUE'}" for flag in option.opts)
    yield from (f"variable TRAINONCE_{name.upper()}" for name in Settings.model_fields)


def _campaign_file():
    for key, value in campaign_keys():
        yield f"key {key}" + (f" = {value['default']!r}" if "default" in value else "")
        words = (word for form in value.get("anyOf", [value]) for word in form.get("enum", ()))
        yield from (f"key {key} may be {word}" for word in words if word is not None)
    yield from (f"placeholder {name}" for name in PER_ALLOCATION)


def _kinds(name, schema):
    """A line for each form, so that one may be added."""
    for form in schema.get("anyOf", [schema]):
        if "items" in form:
            yield from _kinds(f"{name}[]", form["items"])
        for kind in form.get("enum") or [form.get("$ref", form.get("type", "any")).rpartition("/")[2]]:
            yield f"{name}: {kind}"


def _api():
    document = openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route, parameters = f"{method.upper()} {path}", operation.get("parameters", [])
            yield (
                f"{route} is {operation['operationId']}, and requires "
                f"{[p['name'] for p in parameters if p['required']]}"
            )
            for parameter in (each for each in parameters if each["in"] != "path"):
                yield from _kinds(f"{route} {parameter['name']}", parameter["schema"])
            parts = {"body": operation.get("requestBody", {}), **operation["responses"]}
            for part, said in ((part, said) for part, said in parts.items() if part[0] in "b2"):
                for content in said.get("content", {}).values():
                    yield from _kinds(f"{route} {part}", content.get("schema", {}))
    for name, schema in document["components"]["schemas"].items():
        yield from [f"object {name} requires {schema.get('required', [])}"] if name.endswith("Body") else ()
        yield from _kinds(f"object {name}", schema)
        for field, value in schema.get("properties", {}).items():
            yield from _kinds(f"object {name}.{field}", value)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"python {name} requires {[each.name for each in parameters if each.default is each.empty]}"
    for number, each in enumerate(parameters):
        default = "" if each.default is each.empty else re.sub(r" at 0x\w+", "", f" = {each.default!r}")
        yield f"python {name} {'keyword' if each.kind is each.KEYWORD_ONLY else number}: {each.name}{default}"


def _python():
    yield from (f"python trainonce.{name}" for name in trainonce.__all__)
    yield from (f"python trainonce.Run.{name}" for name in vars(trainonce.Run(mock.Mock())) if name[0] != "_")
    yield from _signature("trainonce.attach", trainonce.attach)
    yield from _signature(f"{backend.__name__}.every", backend.every)
    yield from _signature("Client", Client)
    for kind in (trainonce.Run, Client):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            yield from _signature(f"{kind.__name__}.{name}", method) if name[0] != "_" else ()
    for module in (errors, bodies):
        classes = inspect.getmembers(module, inspect.isclass)
        yield from (f"python {module.__name__}.{n}" for n, c in classes if n in getattr(module, "__all__", [n]))


def promises():
    return {*_command_line(), *_campaign_file(), *_api(), *_python()}


if __name__ == "__main__":
    kept = set(KEPT.read_text().splitlines()) if KEPT.exists() else set()
    KEPT.write_text("".join(f"{line}\n" for line in sorted(kept | promises())))
    sys.exit("\n".join(f"broken: {line}" for line in sorted(kept - promises())) or None)
