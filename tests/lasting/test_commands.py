"""Every command line that a manual has shown is still understood."""

import re
import shlex

import pytest
from manual import reference
from manual.pages import PAGES, blocks

COMMANDS = dict(reference.commands())
# The least that each verb needs, and the options that it may be given. Entries are only ever added.
SHOWN = {
    "demo": "--folder here",
    "init": "other.yaml --from-sbatch job.sh --launch-line 14 --json",
    "schema": "",
    "doctor": "campaign.yaml --set cluster=newton --probe --timeout 5m --json",
    "submit campaign.yaml": "a b --set seed=1 --set until=2 --dry-run --hold --from old --duplicate why --amend "
    "--accept why --restart --yes -y --rehearse --rehearse-updates 200 --json",
    "status": "a b --state failed --tag paper --where lr=1 --archived --watch --json",
    "results": "a b --group --sort loss --reverse --metric loss --state failed --tag paper --where lr=1 --archived "
    "--csv --json",
    "rollback a --to 5": "--set until=9 --accept why --skip 6-7 --duplicate why --yes -y --json",
    "tag a paper": "draft --remove --json",
    "note a text": "--json",
    "archive a": "b --undo --json",
    "rename a b": "--json",
    "delete a": "b --yes -y --dry-run --json",
    "du": "a b --json",
    "clean": "a b --yes -y --dry-run --json",
    "show a": "--json",
    "events a": "--json",
    "logs a": "--follow -f --tail 50 --attempt 1 --allocation 2 --rank 3 --evaluation 5 --supervisor --gate",
    "updates a": "b --redone --attempt 1 --points 100 --csv --json",
    "wait a": "b --timeout 2h --json",
    "cancel a": "b --now --json",
    "resume a": "b --json",
    "amend a": "b --set until=2 --accept why --environment --duplicate why --yes -y --json",
    "restart a": "b --set seed=1 --duplicate why --yes -y --json",
    "verify output": "--quick --world-size 2 --json",
    "export a --out weights": "b --update 5 --best --item model --mixed --on-cluster --json",
    "reseal a --accept why": "--update 5 --json",
    "join a": "--gpus 2,3 --job 123",
    "handoff a --out bundle": "--to anyone --now --inputs-up-to 1G --not-secret LABEL_KEY --json",
    "adopt bundle": "--map /old=/new --check-paths --set cluster=newton --hold --accept why --duplicate why --json",
    "move a --to leo": "b --map /old=/new --check-paths --set resources.gpus=2 --hold --now --inputs-up-to 1G "
    "--not-secret LABEL_KEY --accept why --duplicate why --json",
    "reclaim a --force why": "--json",
    "installation": "--json",
    "reindex runs": "--json",
    "tick": "--json --install",
    "serve": "--host 127.0.0.1 --port 8642",
    "data prepare a.txt --tokenizer bytes --out tokens": "more/ --revision main --seed 1 --validation 0 --split line "
    "--split file --field body --eos END --json",
    "cluster add newton --ssh login": "--python python3.12 --setup true --root /scratch --template generic --json",
    "cluster upgrade": "newton leo --json",
    "endpoint": "",  # by which another release learns that it must upgrade this one
    "cluster list": "--json",
    "cluster remove newton": "--yes -y --json",
    "token create grafana": "--write --json",
    "token list": "--json",
    "token revoke grafana": "--json",
}
DEFAULTS = {
    "init": "campaign.yaml",
    "submit campaign.yaml": "--rehearse-updates 4",
    "handoff a --out bundle": "--inputs-up-to 512M",
    "move a --to leo": "--inputs-up-to 512M",
    "data prepare a.txt --tokenizer bytes --out tokens": "--seed 0 --validation 0.01 --split blank --field text",
}


def split(line):
    """The verb, and what follows it up to a comment, a pipe or a redirection."""
    words = ("trainonce", *shlex.split(re.split(r"\s[#>|]", line)[0]))
    verb = max((each for each in COMMANDS if words[: len(each)] == each), key=len)
    return verb, list(words[len(verb) :])


def parse(line):
    verb, rest = split(line)
    assert not hasattr(COMMANDS[verb], "commands"), f"{line}: no such verb"
    return COMMANDS[verb].make_context(" ".join(verb), rest).params


@pytest.mark.parametrize("least", SHOWN)
def test_a_verb_needs_no_more_than_it_did_and_takes_all_that_it_did(least):
    assert (parse(f"{least} {SHOWN[least]}") != parse(least)) == bool(SHOWN[least])


@pytest.mark.parametrize("least", DEFAULTS)
def test_the_defaults_are_the_same(least):
    assert parse(least) == parse(f"{least} {DEFAULTS[least]}")


def test_every_verb_and_option_of_today_is_kept_above():
    kept = dict(split(f"{least} {more}") for least, more in SHOWN.items())
    verbs = {verb: command for verb, command in COMMANDS.items() if not hasattr(command, "commands")}
    flags = [(verb, flag) for verb, command in verbs.items() for each in command.params for flag in each.opts]
    assert sorted(verbs.keys() - kept.keys()) == []
    assert [(verb, flag) for verb, flag in flags if flag[0] == "-" and flag not in kept[verb]] == []


def test_every_command_in_a_block_of_the_manual_is_understood():
    lines = re.findall(r"^trainonce (.*)", "".join(blocks("sh")), re.MULTILINE)
    assert len([parse(line) for line in lines]) > 60


def test_every_command_in_its_text_has_a_known_verb_and_known_options(lab):
    """These may lack their arguments, which `--help` excuses, or the value of their last option."""
    lines = set(re.findall(r"`trainonce ([a-z][^`]*)`", "".join(PAGES.values())))
    assert len(lines) > 30
    for verb, rest in map(split, lines):
        assert lab.cli(*verb[1:], "--help", *rest, "VALUE").out.startswith(f"Usage: {' '.join(verb)} ")


def test_the_version_and_the_exit_statuses(lab):
    assert re.fullmatch(r"trainonce \d\S*\n", lab.cli("--version").out)
    lab.cli("verify", lab.project, expect=1)
    lab.cli("show", "nothing", expect=2)
    lab.cli("init", lab.write("campaign.yaml", ""), expect=3)
