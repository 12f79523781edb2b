"""The manual agrees with the code."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from lasting import surface
from orchestrator.model.records import Outcome, State
from orchestrator.service.settings import Settings

CHECKOUT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"))}
COMMANDS = dict(surface.commands())


def unmentioned(words, *pages):
    text = "".join(PAGES[name] for name in pages)
    return sorted({word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)})


def faults_in(line):
    words = shlex.split(re.split(r"\s[#>|]|&&|;|\)", line)[0])
    verb = max((each for each in COMMANDS if tuple(words[: len(each)]) == each), key=len)
    flags = {"--help", *(flag for each in COMMANDS[verb].params for flag in each.opts)}
    rest = words[len(verb) :]
    unknown = [word for word in rest if re.match("--?[a-z]", word) and word.partition("=")[0] not in flags]
    return [line] if unknown or (hasattr(COMMANDS[verb], "commands") and rest[:1] and rest[0][0] != "-") else []


def test_every_help_has_an_example_that_is_a_command():
    examples = {words: re.findall(r"Example: (.*)", command.help) for words, command in COMMANDS.items()}
    assert [words for words, found in examples.items() if not found] == []
    assert [fault for found in examples.values() for line in found for fault in faults_in(line)] == []


def test_every_command_in_the_manual_has_a_known_verb_and_known_flags():
    text = "".join(PAGES.values()).replace("\\\n", " ")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = [
        *re.findall(r"`(trainonce [a-z][^`]*)`", text),
        *re.findall(r"^(?:\$ )?(trainonce .*)", blocks, re.MULTILINE),
    ]
    assert len(lines) > 40
    assert [fault for line in lines for fault in faults_in(line)] == []


def test_the_reference_has_every_verb_flag_setting_key_and_route():
    flags = [flag for command in COMMANDS.values() for each in command.params for flag in each.opts if flag[:2] == "--"]
    settings = [f"TRAINONCE_{name.upper()}" for name in Settings.model_fields]
    assert unmentioned([*(words[-1] for words in COMMANDS), *settings, *State, *Outcome], "command-line.md") == []
    assert unmentioned(flags, *PAGES) == []
    keys = (key.rpartition(".")[2] for key, _ in surface.campaign_keys())
    assert unmentioned(keys, "campaign-file.md", "trainer.md") == []
    routes = (path.rpartition("/")[2] for path in surface.openapi()["paths"] if not path.endswith("}"))
    assert unmentioned(routes, "service.md", "operating.md") == []


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(text):
        return {
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.M)
        }

    broken = []
    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = CHECKOUT / ("" if name == "README.md" else "docs") / (file or name)
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append((name, file, anchor))
    assert broken == []


@pytest.mark.slow
def test_the_quickstart_runs_as_it_is_written(lab):
    (lab.project / "examples").mkdir()
    subprocess.run(["cp", "-r", CHECKOUT / "examples/own-script", lab.project / "examples"], check=True)
    script = re.search(r"```sh\n(.*?)```", PAGES["quickstart.md"], re.DOTALL)[1]

    done = subprocess.run(["bash", "-ec", script], cwd=lab.project, capture_output=True, text=True)

    assert (done.returncode, "y = 2.9395 x + 0.9968" in done.stdout) == (0, True), done.stdout + done.stderr
