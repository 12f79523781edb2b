"""What an arm's command shows before it runs: a missing script, a launch line that will not work, a shared output."""

import ast
import importlib.util
import itertools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from orchestrator.errors import BadInputError, suggest
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.placeholders import PLACEHOLDER, fill, fill_command, names_in, values_of
from orchestrator.model.secrets import strings_in
from orchestrator.spec.identity.science import files_of_module
from orchestrator.spec.resolve import ResolvedArm

UNKNOWN = "$"  # in place of what only a job can tell
_RUNNER = re.compile(r"(.*/)?(python[0-9.]*|torchrun|accelerate|deepspeed|bash|sh|uv|srun|mpirun)")
_PREFIX = re.compile(r"\w+=.*|env|exec|time", re.DOTALL)
_MAKES_FILES = re.compile(r"\b(tar|unzip|git|cp|rsync|ln|mv|wget|curl|make|nbconvert|jupytext)\b")
_ELSEWHERE = re.compile(r"--(pwd|cwd|chdir|workdir|container-workdir|directory)\b|(^| )-w |^cd ")
_FIXED_PORT = re.compile(r"(master|main[_-]process)[_-]port[= ]+\d|rdzv[_-]endpoint[= ]+\S+:[1-9]", re.IGNORECASE)
_PORT_FLAGS = {"deepspeed": "--master_port", "accelerate launch": "--main_process_port"}
_OWN_RANKS = re.compile(r"(^|[\s/])(torchrun|accelerate launch|deepspeed |torch\.distributed\.(run|launch))")
_OUTPUT = re.compile(
    r"-o|(.*[-_.])?(out(put)?|save|results?|(ckpt|checkpoints?|run|exp(eriment)?|work|default_root)(?=[-_]?[df]))"
    r"([-_]?(dir|folder|path|to))?",
    re.IGNORECASE,
)
_SETTING = re.compile(r"""^\s*["']?([\w.-]+)["']?\s*[:=]\s*["']?([^\s"',#]+)""", re.MULTILINE)


def require_programs(arms: Sequence[ResolvedArm]) -> None:
    problems: dict[str, str] = {}
    for arm in arms:
        for problem in (*_missing_script(arm.spec), *_missing_factory(arm.spec)):
            problems.setdefault(problem, arm.spec.full_name)
    if problems:
        lines = (f"{name}: {problem}" for problem, name in problems.items())
        raise BadInputError("\n".join([*lines, "Nothing was recorded or queued."]))


def words_of(spec: ArmSpec) -> list[str]:
    """The command's words and operators, as far as they are known before it runs."""
    values = values_of(spec)
    names = PLACEHOLDER.findall(str(spec.command))
    line = fill_command(spec.command or "", {**dict.fromkeys(names, UNKNOWN), **values})
    words = shlex.shlex(line.replace("\\\n", "").replace("\n", " ; "), posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # bash knows quoting that shlex does not
        return []


def doubtful_factory(spec: ArmSpec) -> list[str]:
    """For the plan, where only the job's own environment can tell."""
    module = (spec.trainer.model.factory or "").partition(":")[0] if spec.trainer else ""
    if not module or _file_of(spec, module, "/__init__.py"):
        return []
    return [f"The factory's module, {module}, is not in the code, so the job's Python must have it installed."]


def _missing_script(spec: ArmSpec) -> Iterator[str]:
    """Only of the first command: after that, files may have been made, and the folder changed."""
    words, below = words_of(spec), ""
    if words[:1] == ["cd"] and words[2:3] in (["&&"], [";"]):
        below, words = f"{words[1]}/", words[3:]
    while words and _PREFIX.fullmatch(words[0]):
        words = words[1:]
    words = words[: next((n for n, word in enumerate(words) if re.fullmatch(r"[;&|()<>]+", word)), len(words))]
    if not words or _ELSEWHERE.search(" ".join([spec.wrap or "", *words])):
        return
    named = words[:1] if words[0].startswith("./") else []
    for flag, word in itertools.pairwise(words) if _RUNNER.fullmatch(words[0]) else ():
        if flag in ("-m", "--module") and not word.startswith(("torch.distributed", "accelerate", "deepspeed")):
            top = word.partition(".")[0]
            ours = top != word and not below and spec.code and os.path.isfile(f"{spec.code}/{top}/__init__.py")
            if ours and UNKNOWN not in word and not _file_of(spec, word, ""):
                yield f"The command runs the module {word}, and {spec.code}/{top} has none of that name. Mend it."
            return
        if flag == "-c" or word.endswith((".py", ".sh")):
            named = [] if flag == "-c" or word.startswith("-") else [word]
            break
    for name in (os.path.join(below, each) for each in named):
        if not _may_be_there(spec, name):
            folder = Path(spec.code or "", name).parent
            beside = [each for each in os.listdir(folder) if each.endswith(name[-3:])] if folder.is_dir() else []
            hint = suggest(Path(name).name, beside, "scripts there") if spec.code else "Set `code`."
            yield f"The command runs {name}, which does not exist in {spec.code or 'its working folder'}. {hint}"


def _may_be_there(spec: ArmSpec, name: str) -> bool:
    if re.search(r"[$*?`{]|^~", name):
        return True
    if name.startswith("/") and (spec.wrap or not os.path.isdir(os.path.dirname(name)) or os.path.exists(name)):
        return True  # its folder may be there on the nodes alone, or in a container
    path, setup = PurePosixPath(name), "\n".join(spec.setup)
    linked = any(path.is_relative_to(link) for link in spec.links)
    made = _MAKES_FILES.search(setup) is not None or path.name in setup
    return linked or made or (spec.code is not None and os.path.exists(Path(spec.code, name)))


def _missing_factory(spec: ArmSpec) -> Iterator[str]:
    if spec.trainer is None or spec.trainer.model.factory is None:
        return
    module, _, name = spec.trainer.model.factory.partition(":")
    if file := _file_of(spec, module, "/__init__.py"):
        if file.suffix == ".py" and (defined := _names_in(file)) is not None and name not in defined:
            yield f"trainer.model.factory: {file} defines no {name}. {suggest(name, defined, 'names there')}"
        return
    top = module.partition(".")[0]
    other_python = spec.setup or spec.wrap or "PYTHONPATH" in {*spec.env, *spec.exports}
    ours = top != module and _file_of(spec, top, "/__init__.py")
    if ours or not (other_python or importlib.util.find_spec("deepspeed") is None or importlib.util.find_spec(top)):
        yield f"trainer.model.factory: there is no module {module} in {spec.code}, and none is installed. Mend it."


def _file_of(spec: ArmSpec, module: str, inside: str) -> Path | None:
    paths = (Path(spec.code, name) for name in files_of_module(module, inside) if spec.code)
    return next((path for path in paths if path.exists()), None)


def _names_in(file: Path) -> set[str] | None:
    """Every name that is bound anywhere in it. None if it may have others, or is for a newer Python."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return None
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return None if names & {"*", "__getattr__"} else names


def launch_pitfalls(spec: Settings) -> list[str]:
    shaped = (spec.model_copy(update={"resources": shape}) for shape in spec.resources.shapes)
    return list(dict.fromkeys(pitfall for each in shaped for pitfall in _pitfalls(each)))


def _pitfalls(spec: Settings) -> Iterator[str]:
    command = shlex.join(spec.command) if isinstance(spec.command, list) else spec.command or ""
    several = spec.resources.nodes > 1

    def runs(program: str) -> bool:
        return re.search(rf"(^|[;&|(\n])\s*(\w+=\S*\s+)*(exec\s+)?(\S*/)?{program}\s", command) is not None

    for name in re.findall(r"\$\{(\w+):\?", spec.wrap or ""):
        if not (name in {*spec.exports, *spec.env, *os.environ} or name in "".join(spec.setup)):
            yield f"`wrap` needs {name}, which is not set, so every job would fail. Set exports.{name}."
    if runs("srun") and spec.processes > 1:
        yield f"The command holds an srun, and is itself started {spec.processes} times. Leave the srun out."
    if spec.per_rank and spec.processes > spec.resources.nodes and _OWN_RANKS.search(command):
        yield "With `launch: rank` every rank runs the launcher, which starts ranks of its own. Use `launch: node`."
    by_task = any(re.match("--cpus-per-task|-c", option) for option in spec.resources.sbatch)
    if by_task and spec.per_rank and spec.processes > spec.resources.nodes:
        yield "--cpus-per-task counts for a whole node here, and its ranks share them. resources.cpus says the same."
    if _FIXED_PORT.search(command):
        yield "The command names a fixed port, so two arms cannot share a node. Write {{master_port}} in its place."
    for launcher, flag in _PORT_FLAGS.items():
        if runs(launcher) and not re.search(r"(master|process)[_-]port", command):
            yield f"{launcher} takes port 29500, so two arms cannot share a node. Add {flag} {{{{master_port}}}}."
    if several and "--standalone" in command:
        yield "With --standalone each node would train alone. Leave it out: torchrun finds the other nodes by itself."
    if several and runs("deepspeed") and "--no_ssh" not in command:
        yield "The deepspeed launcher is for one node here. On several, use torchrun or `launch: rank`."
    if several and runs("accelerate launch") and not re.search(r"machine[_-]rank", command):
        yield "On several nodes, accelerate needs --machine_rank {{node_rank}} --main_process_ip {{master_addr}}."


def uses_its_output_folder(spec: ArmSpec) -> bool:
    texts = list(strings_in([spec.command, spec.env, spec.links, spec.templates, spec.setup, spec.exports]))
    return any("output" in names_in(text) or "TRAINONCE_OUTPUT" in text for text in texts)


def shared_outputs(arms: Sequence[ResolvedArm]) -> dict[str, tuple[str, str]]:
    """By arm: a path that it seems to write to, and another arm that does too."""
    writers = defaultdict(list)
    for spec in (arm.spec for arm in arms):
        for path in set(_fixed_outputs(spec)):
            writers[path].append(spec.name)
    return {
        name: (path, names[name == names[0]]) for path, names in sorted(writers.items()) if names[1:] for name in names
    }


def _fixed_outputs(spec: ArmSpec) -> Iterator[str]:
    words, values = words_of(spec), values_of(spec)

    def filled(text: str) -> str:
        return fill(text, {**dict.fromkeys(PLACEHOLDER.findall(text), UNKNOWN), **values})

    settings = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    settings += [(name, filled(value)) for name, value in spec.env.items()]
    settings += [pair for text in spec.templates.values() for pair in _SETTING.findall(filled(text))]
    named = [value for key, value in settings if _OUTPUT.fullmatch(key)]
    if not (named or uses_its_output_folder(spec)) and (spec.checkpoints.path or spec.watch.update):
        # It saves somewhere, and not where we look. Any folder that it is given without a flag may be the place.
        named = [word for flag, word in itertools.pairwise(words) if flag[:1] != "-" and not os.path.isfile(word)]
    inputs = {source.path for source in spec.all_inputs().values()}
    for name in named:
        if (path := _beyond_the_working_folder(spec, name)) and path not in inputs and not path.startswith("/dev/"):
            yield path


def _beyond_the_working_folder(spec: ArmSpec, name: str) -> str | None:
    """Each arm has a working folder of its own, in which only its `links` lead to what others see too."""
    if not name or UNKNOWN in re.sub(r"^\$\{?[A-Z_]+\}?/|/\$\{?USER\}?", "", name):
        return None
    if name.startswith(("/", "~", "$")):
        return os.path.normpath(name)
    path = PurePosixPath(name)
    for link, target in spec.links.items():
        if path.is_relative_to(link):
            return None if "{{" in target else os.path.normpath(target / path.relative_to(link))
    return None
