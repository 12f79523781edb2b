"""The service's messages name the page's controls, and users' own text stays as it is."""

import ast
import re
from pathlib import Path

import pytest
from support.browser import visit

import orchestrator
from orchestrator.model.reasons import Reason

TOP = Path(orchestrator.__file__).parents[1]
# Those whose messages reach a page. The others answer verbs that only the command line has.
SOURCES = ("orchestrator/service/submit", "orchestrator/rules", "orchestrator/job", "orchestrator/store", "trainonce")
MODULES = ("service/requests", "service/rollback", "service/environment", "spec/changes", "armdir/snapshots")
HAS_A_CONTROL = re.compile(
    r"--(set|accept|amend|restart|duplicate|environment|skip)\b|trainonce (amend|resume|restart|rollback|delete|show)"
)
RENDER = """async (messages) => {
  const base = document.querySelector("script[type=module]").src;
  const [{ prose }, { h }] = await Promise.all(["messages.js", "dom.js"].map((name) => import(new URL(name, base))));
  return messages.map((message) => {
    const node = h("p", {}, prose(message));
    node.querySelectorAll("code").forEach((code) => code.replaceWith(`[${code.textContent}]`));
    return node.textContent;
  });
}"""


def sentences_in(path):
    """Its strings of several words, but no docstrings. An f-string gets 1 for each of its values."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    inner = {node.value for node in nodes if isinstance(node, ast.Expr)}
    inner |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in inner:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "1" for part in parts)
            yield from [text] * (len(text.split()) > 3)


@pytest.fixture
def said(service, page):
    return lambda *messages: page.evaluate(RENDER, messages)


def test_no_message_in_the_source_is_left_with_a_flag_that_has_a_control(said):
    paths = [path for folder in SOURCES for path in (TOP / folder).rglob("*.py") if path.stem != "rehearsal"]
    paths += [TOP / f"orchestrator/{name}.py" for name in MODULES]
    messages = [text for path in paths for text in sentences_in(path) if HAS_A_CONTROL.search(text)]
    assert len(messages) > 30
    both_at_once = "--accept goes on from the checkpoint, and --restart begins from zero. Choose one."  # no form can
    assert [text for text in said(*messages) if HAS_A_CONTROL.search(text)] == [both_at_once]


def test_commands_become_controls_and_what_users_wrote_stays(lab, api, service, page, said):
    lab.campaign(command="echo --restart")
    lab.submit("--hold", "--set", "env.A=x y")
    lab.campaign(command="echo '`amend --set a=1`, or --accept REASON'")
    drift = api.post("/api/v1/campaigns/c/arms/a/restart", json={"dry_run": True}).json()["notes"][:2]
    typo = api.post("/api/v1/campaigns/c/arms/a/amend", json={"set": ["untill=5"]}).json()["detail"]
    theirs = ["train.py: error: unrecognized arguments: --accept --set x=1", "Accepted, because: `--restart` is slow"]

    memory, changed, advice, mistyped, tick, *kept = said(
        Reason.HOST_MEMORY.words(job="Job 7", kept=""), *drift, typo, "Run `trainonce tick`.", *theirs
    )

    assert "more with Amend (put [resources.memory=SIZE] under “Changes”), then resume." in memory
    assert changed == drift[0]
    assert advice == (
        f"To take today's instead: Submit [{lab.file}], with [a] under “Only these arms”, [env.A=x y] under "
        "“Overrides” and the choice “Take all of it, and begin from zero” (under “If a recorded arm differs”)."
    )
    assert mistyped.startswith("[untill=5] under “Changes”: untill is not a known key.")
    assert (tick, kept) == ("Run [trainonce tick].", theirs)

    visit(page, f"{service.url}/submit")
    conflict = api.post("/api/v1/campaigns", json={"spec": lab.file.read_text(), "base_dir": str(lab.project)}).json()
    labels = re.findall("“(.*?)”", " ".join(said(conflict["detail"], typo, "with `--amend`", drift[1])))
    assert len(set(labels)) == 6
    assert [label for label in labels if label not in page.locator("main").text_content()] == []
