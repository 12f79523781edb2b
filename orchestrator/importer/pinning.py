"""The script ran as one job, and its first lines on one node. What it drew once must not change along a chain."""

import re
from dataclasses import dataclass, field

from orchestrator.importer.script import DECLARING, Script, assignments_of, names_in
from orchestrator.importer.shell import Command, Expansion, expansions, spliced

# A hard link is made whole or not at all, and only once, so all nodes read the same value. The one beside the output
# outlasts a change of code, and the copy in the working folder goes along when the arm is handed off.
_FIRST_VALUE = """FIRST_VALUES=$PWD/.first-values
first_value() {  # NAME VALUE: prints the value that the arm's first job gave for the name
    local kept="$TRAINONCE_OUTPUT.first/$1" copy="$FIRST_VALUES/$1" new
    mkdir -p "${kept%/*}" "$FIRST_VALUES" && new=$(mktemp "$kept.XXXXXX") || return
    cat "$copy" >"$new" 2>/dev/null || printf %s "$2" >"$new"
    ln "$new" "$kept" 2>/dev/null || true
    rm -f "$new"
    [ -s "$copy" ] || cp "$kept" "$copy"
    cat "$kept"
}"""
_JOB_ID = re.compile(r"(?<![\w.])SLURM_(?:ARRAY_)?JOB_?ID\b(?!=)")
_RUN = r"(?:\$\(|`|\|)\s*(?:/\S*/)?"
_DRAWN = re.compile(
    rf"\b(?P<variable>S?RANDOM|EPOCHSECONDS|EPOCHREALTIME|BASHPID)\b|\$\$|{_RUN}(?P<program>date|shuf|uuidgen|openssl)\b"
    r"|/dev/u?random|random/uuid|%\(.*\)T|import (?:random|uuid|secrets|time|datetime|wandb)|from datetime|\$\{now:"
)
_CLOCK = re.compile(r"date|EPOCH|time")
_OWN_FOLDER = re.compile(  # the start of a path that a site makes for each job, or that lies on a node's own disk
    r"""(?:(?<![\w}])(?:/var)?/(?:tmp|dev/shm|local[\w-]*)/\S*|\$\{?\w*(?:TMP|LOCAL)\w*\}?"?/\S*"""
    r"""|(?<![\w}])/(?:l?scratch[\w-]*|raid|nvme\w*)/(?:\$\{?USER\}?/|\w*jobs?\w*/)?(?:(?:slurm|job)[\w.-]*)?)"?$"""
)
_SCRATCH = re.compile(
    r"\$\{?(\w*TMP(?:_?DIR)?|TEMP|\w*LOCAL_?(?:SCRATCH|DIR)\w*|SCRATCH_?LOCAL|(?:JOB|L|L_|SLURM_)SCRATCH\w*|\w*JOBFS)\b"
    r"|\bmktemp\b|(?<![\w}/.])/(?:tmp|dev/shm)\b"
)
_THIS_NODE = re.compile(
    r"\$\((/bin/)?hostname( -[sf])?\)|`(/bin/)?hostname( -[sf])?`|\$\{?(HOSTNAME|SLURMD_NODENAME)}?"
)
_BY_NODE = re.compile(rf"{_RUN}(hostname|ip|ifconfig)\b|\b(HOSTNAME|SLURMD_NODENAME)\b")
_BY_TASK = re.compile(r"\bSLURM_(PROCID|NODEID|LOCALID)\b")
_BY_HISTORY = re.compile(rf"\bSLURM_(RESTART_COUNT|JOB_(START|END)_TIME)\b|{_RUN}(ls|find|git|squeue|sacct)\b")
_SLURM = re.compile(r"(?<![\w-])(scontrol|squeue|sacct|sstat|scancel|sbatch|sgather|seff)\b|--jobid")
_PORT = re.compile(r"""(?i)(?<![a-z])port(?![a-z])[\w-]*[= ]+\S*$""")
_OURS = ("MASTER_ADDR", "MASTER_PORT")  # `env` sets them again


@dataclass
class Pinned:
    script: Script
    texts: list[str] = field(default_factory=list)
    before_setup: list[str] = field(default_factory=list)
    after_setup: list[str] = field(default_factory=list)


def pin(script: Script, texts: list[str], idle: set[str], nodes: int, tasks: int) -> Pinned:
    """`texts` are the pieces of the launch line, and `idle` the variables that were written out in them."""
    return _Pinner(script, nodes, tasks).pin(texts, idle)


class _Pinner:
    def __init__(self, script: Script, nodes: int, tasks: int) -> None:
        self._script, self._findings, self._nodes, self._tasks = script, script.findings, nodes, tasks
        self._first_job = self._first_node = False
        self._names: dict[str, int] = {}
        self._hoisted: list[str] = []

    def pin(self, texts: list[str], idle: set[str]) -> Pinned:
        script, variables = self._script, self._script.variables
        to_slurm = " ".join(each.text for each in script.earlier if _SLURM.search(each.text))
        for_slurm = {each.name for each in variables.behind(to_slurm)}
        acting = [each for each in script.earlier if _acts(each)]
        in_launch = {name for text in texts for name in names_in(text)}.difference(_OURS)
        seen = {each.name for each in variables.behind_names(in_launch | (variables.exported - idle - set(_OURS)))}
        live = seen | {each.name for each in variables.behind(" ".join(map(script.text, acting)))}
        values = " ".join([*texts, *(each.value for each in variables.behind_names(live))])
        added_to = set(names_in(" ".join(re.findall(r"\(\([^()]*[-+][^()]*\)\)", values))))
        edits = []
        for command in script.earlier:
            names = {each.name for each in assignments_of(command)}
            if not (names & live or _acts(command)):
                continue
            reckoned_with = names & added_to and re.search("%s|EPOCH", command.text)  # a deadline, in two steps
            may_change = not (command.repeated or reckoned_with or names & for_slurm or _SLURM.search(command.text))
            for span, text in script.parts(command):
                reaches = bool(names & seen) or span is command.document
                new = self._steadied(text, command.line, may_change, reaches, document=span is command.document)
                edits += [(span.start, span.end, new)] if new != text else []
        texts = [self._steadied(text, script.launch.line, True, True, hoist=True) for text in texts]
        before = [_FIRST_VALUE] if self._first_job or self._names else []
        before += ['export FIRST_JOB_ID="$(first_value job "$SLURM_JOB_ID")"'] if self._first_job else []
        before += ["export FIRST_NODE=$MASTER_ADDR"] if self._first_node else []
        return Pinned(script.edited(edits), texts, before, self._hoisted)

    def _steadied(
        self, text: str, line: int, may_change: bool, reaches: bool, *, document: bool = False, hoist: bool = False
    ) -> str:
        """`reaches` says that the program sees the value, which makes a value that still changes worth a word."""
        text = _JOB_ID.sub(lambda match: self._job_id(match, line, may_change, reaches), text)
        edits, pieces = [], list(expansions(text, document=document))
        for piece in pieces:
            if may_change and (new := self._replacement(piece, text[: piece.start], line, reaches, hoist)):
                edits.append((piece.start, piece.end, new))
            elif reaches:
                self._report_place(piece, line)
        if reaches:
            self._report_changes(spliced(text, [(start, end, "") for start, end, _ in edits]), line)
        return spliced(text, edits)

    def _job_id(self, match: re.Match[str], line: int, may_change: bool, reaches: bool) -> str:
        before = match.string[: match.start()].removesuffix("{").removesuffix("$")
        if before.endswith(("environ['", 'environ["')) or match[0] not in names_in(match.string):
            return match[0]
        if may_change and not _PORT.search(before) and not self._in_own_folder(before):
            self._first_job = True
            self._findings.changed(line, f"${match[0]} differs between jobs, so it became the arm's $FIRST_JOB_ID.")
            return "FIRST_JOB_ID"
        if reaches and _PORT.search(before):
            self._findings.note(line, f"This port comes from ${match[0]}, so each job has its own.")
        elif reaches:
            self._findings.check(
                line,
                f"${match[0]} differs between jobs, and stays, since it seems to be meant for one job. What is saved "
                "under it is lost to the next: saves belong in {{output}}.",
            )
        return "SLURM_JOB_ID" if "ARRAY" in match[0] else match[0]  # ours is no array

    def _in_own_folder(self, before: str) -> bool:
        word = re.split(r"[\s=]", before)[-1]
        return any(_OWN_FOLDER.search(each) for each in (word, self._script.variables.literal(word.strip('"')) or ""))

    def _replacement(self, piece: Expansion, before: str, line: int, reaches: bool, hoist: bool) -> str | None:
        if self._nodes > 1 and reaches and _THIS_NODE.fullmatch(piece.text):
            self._first_node = True
            self._findings.changed(line, f"`{piece.text}` was the first node's name, so it became $FIRST_NODE.")
            return "${FIRST_NODE}"
        drawn = _DRAWN.search(piece.text)
        if drawn is None or "{{" in piece.text or "mktemp" in piece.text or _is_a_deadline(piece.text, before):
            return None
        if self._nodes == 1 and (_PORT.search(before) or self._in_own_folder(before)):
            return None
        kind = (drawn["variable"] or drawn["program"] or "value").upper()
        self._names[kind] = count = self._names.get(kind, 0) + 1
        name = f"{kind}_{count}" if count > 1 else kind
        self._findings.changed(
            line, f"`{piece.text}` differs between jobs, so every job and node now gets the first job's value."
        )
        call = f'$(first_value {name.lower()} "{piece.text}")'
        if not hoist:
            return call
        self._hoisted.append(f'export FIRST_{name}="{call}"')
        return f"${{FIRST_{name}}}"

    def _report_place(self, piece: Expansion, line: int) -> None:
        found = _BY_TASK.search(piece.text) if self._nodes * self._tasks > 1 else None
        if found or (self._nodes > 1 and _BY_NODE.search(piece.text) and "srun" not in piece.text):
            self._findings.check(
                line,
                f"`{piece.text}` was worked out once, on the first node, and now differs between nodes or ranks. "
                "If all must agree, use {{master_addr}} or a fixed value.",
            )

    def _report_changes(self, text: str, line: int) -> None:
        if (found := _DRAWN.search(text)) and not _PORT.search(text[: found.start()]):
            self._findings.check(
                line,
                f"`{_bare(found[0])}` differs between jobs here, and cannot be kept at its first value. If it names "
                "or seeds the run, use $TRAINONCE_RUN_ID or {{seed}}.",
            )
        elif found:
            self._findings.note(line, f"This port comes from `{_bare(found[0])}`, so each job has its own.")
        if found := _BY_HISTORY.search(text):
            self._findings.check(
                line,
                f"`{_bare(found[0])}` may say something else in each job, and in the snapshot, than it did under "
                "sbatch. To resume, use `resume_args`. Otherwise write the value in.",
            )
        for found in _SCRATCH.finditer(text):
            if found[1] and self._script.variables.last(found[1]):  # the script's own, which is judged where it is set
                continue
            disposable = re.match(r"(export\s+)?\w*(CACHE|TMP|TEMP)\w*=", text) and "mktemp" not in text
            (self._findings.note if disposable else self._findings.check)(
                line,
                f"`{found[0].replace('{', '')}` is another place in each job and on each node. Data that `setup` puts "
                "there is found, but what the program saves there is lost to the next job: saves belong in {{output}}.",
            )


def _acts(command: Command) -> bool:
    inert = (*DECLARING, "[", "[[", "test", "case", "trap", "sleep", "let")
    return not (command.name in inert or command.only_prints or _SLURM.search(command.text))


def _is_a_deadline(text: str, before: str) -> bool:
    """A time that is reckoned with must stay the job's own: the first job's deadline would stop all the others."""
    named = re.search(r"(?i)(start|end|stop|deadline|until|now)[\w-]*[= ]+\"?$", before) and re.search("%s|EPOCH", text)
    return bool(_CLOCK.search(text) and (named or re.search(r"^\$\(\(.*[-+] *[$\w(]{2}|\s(-d|--date)\b", text)))


def _bare(found: str) -> str:
    return found if found == "$$" else found.lstrip("$({`| ")
