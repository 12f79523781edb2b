"""Finding a Python on a cluster that will do, and saying what would give one."""

import re
from collections.abc import Sequence

from orchestrator.errors import listed
from orchestrator.sdk.ssh.bootstrap import FOLDER
from orchestrator.sdk.ssh.wire import MARK

OLDEST = (3, 11)
# One line that sh, csh and fish all read alike. The login shell's start-up files get neither our input nor our output.
LINE = """sh -c 'exec bash -lc "$0" 7<&0 8>&1 </dev/null >&2' 'read -r -d "" script <&7; eval "$script"'"""
# Python 2 must be able to read it.
_OBJECTION = f"""
import platform, sys, sysconfig
def end(why):
    print("is " + platform.python_version() + why)
    sys.exit(1)
if sys.version_info < {OLDEST}:
    end("")
if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    end(", but not the usual CPython")
for name in ("venv", "sqlite3", "ssl", "zlib", "ctypes"):
    try:
        __import__(name)
    except ImportError:
        end(", but lacks " + name)
"""
_SCRIPT = f"""
set +eu
take() {{ IFS= read -r -d '' "$1" <&7; }}
say() {{ local LC_ALL=C; local text=${{2:0:1000}}; printf '{MARK} %s %d\\n%s' "$1" "${{#text}}" "$text" >&8; }}
take _objection; take _program; take _given; take _lines
_setup=~/{FOLDER}/setup.sh
test -e "$_setup" && . "$_setup" 7<&- 8>&-
set +eu
while IFS= read -r _line; do
    test -z "$_line" || grep -qsxF -e "$_line" "$_setup" || eval "$_line" </dev/null 7<&- 8>&- || {{
        say setup "$_line"; exit
    }}
done <<<"$_lines"
case $_given in
    "") set -- ~/{FOLDER}/venv/bin/python python3 python3.{{20..{OLDEST[1]}}} python /usr/bin/python3 \\
        ~/{{miniforge3,mambaforge,miniconda3,anaconda3,micromamba,.local}}/bin/python3 /opt/conda/bin/python3 \\
        ~/{{.local/share/uv/python,.pyenv/versions,.conda/envs,micromamba/envs}}/*/bin/python3 ;;
    "~/"*) set -- ~/"${{_given:2}}" ;;
    *) set -- "$_given" ;;
esac
for _name; do
    _python=$(type -P -- "$_name") || continue
    _why=$("$_python" -E -c "$_objection" 2>&1) && exec "$_python" -I -c "$_program" <&7 >&8 7<&- 8>&-
    say python "$_python ${{_why##*$'\\n'}}"
done
type module >/dev/null 2>&1 && for _verb in avail spider; do
    module -t $_verb 2>&1 | grep -iE 'python|conda|forge' | head -n 500 | while read -r _line; do
        say $_verb "$_line"
    done
done
say none ""
"""
_MODULE = re.compile(
    r"(?P<name>(?:[\w.+-]+/)*(?:cray-|intel-)?python3?[/-](?P<major>3)\.(?P<minor>\d+)[\w.+/-]*)", re.I
)
_CONDA = re.compile(r"(?P<name>(?:[\w.+-]+/)*(?:miniforge|mambaforge|miniconda|anaconda)3?/[\w.+-]+)", re.I)


def search(program: str, python: str | None, setup: Sequence[str]) -> bytes:
    """What `LINE` is to read. It runs `program` in the first Python that will do, or says in frames what it found."""
    return "".join(f"{each}\0" for each in (_SCRIPT, _OBJECTION, program, python or "", "\n".join(setup))).encode()


def advice(said: Sequence[tuple[str, str]], given: str | None) -> str:
    """From the frames of a search that has failed."""
    found = [*dict.fromkeys(text for kind, text in said if kind == "python")]
    seen = f"{listed(found, joint='; ')}." if found else f"There is no {given or 'python3'} there."
    at_hand, hidden = ([text for kind, text in said if kind == verb] for verb in ("avail", "spider"))
    if module := _newest(at_hand):
        return f"{seen} A module would give one: add --setup 'module load {module}'."
    if module := _newest(hidden):
        return (
            f"{seen} A module would give one, after those that `module spider {module}` names there: "
            f"add --setup 'module load THOSE {module}'."
        )
    if condas := [match["name"] for line in at_hand if (match := _CONDA.match(line))]:
        return f"{seen} A module may give one: add --setup 'module load {condas[-1]}'."
    return (
        f"{seen} Install one in your home there, with `uv python install 3.12` or with Miniforge in ~/miniforge3, "
        "and run this again. Or name one with --python PATH."
    )


def _newest(lines: Sequence[str]) -> str | None:
    matches = (match for line in lines if (match := _MODULE.match(line)))
    modules = [((int(each["major"]), int(each["minor"])), each["name"]) for each in matches]
    return max((each for each in modules if each[0] >= OLDEST), default=(OLDEST, None))[1]
