"""trainonce, installed outside the checkout. An editable install would hide packaging faults."""

import ast
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from support import zero

CHECKOUT = Path(__file__).parents[1]
OF_THE_SOURCE = ("direct_url.json", "RECORD")  # pip notes in these where it installed from


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree as it is now."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    copy = tmp_path / "repository"
    for name in filter(lambda name: (CHECKOUT / name).is_file(), names):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.com",
        "-c",
        "commit.gpgsign=false",
        "commit",
        "-qm",
        "all",
        cwd=copy,
    )
    return copy


def installed_in(folder):
    patterns = ("train*/**/*", "orchestrator/**/*")
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.name not in OF_THE_SOURCE}


@pytest.mark.cold
def test_it_installs_alike_from_a_wheel_and_from_git_and_runs_arms_beside_a_trainer_py(lab, repository):
    environment, from_git = lab.folder / "environment", lab.folder / "from-git"
    venv.create(environment)
    (packages,) = environment.glob("lib/*/site-packages")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=repository)
    # The dependencies are borrowed, so that nothing is downloaded. Their .pth files, and so the checkout, are not.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--disable-pip-version-check")
    install = (environment / "bin/python", "-m", "pip", "install", "--no-compile", *offline)
    run(*install, "--target", from_git, f"git+file://{repository}", cwd=lab.folder)
    run(*install, *repository.glob("dist/*.whl"), cwd=lab.folder)
    shutil.rmtree(repository)
    assert installed_in(from_git) == installed_in(packages)

    lab.write("trainer.py", "import trainonce\nprint('my own trainer', trainonce.attach().update)\n")
    lab.write("orchestrator.py", "raise SystemExit('not ours')\n")
    arms = {
        "own": {"command": "python3 -m trainer"},
        "ours": {"trainer": zero.trainer(lab, updates=4, offload=False), "code": "."},
    }
    lab.campaign(arms=arms)
    trainonce = environment / "bin/trainonce"
    run(trainonce, "submit", "campaign.yaml", "--dry-run", "--set", "cluster=slurm", cwd=lab.project)
    run(trainonce, "submit", "campaign.yaml", cwd=lab.project)
    run(trainonce, "wait", "c", cwd=lab.project)

    assert run(trainonce, "logs", "own", cwd=lab.project) == "my own trainer 0\n"
    shown = json.loads(run(trainonce, "show", "ours", "--json", cwd=lab.project))
    assert Path(shown["output"], "final/model.safetensors").is_file()
    assert str(environment) in Path(shown["directory"], "attempt-1/allocations/0001/job.sh").read_text()
    where = run(
        environment / "bin/python", "-P", "-c", "import orchestrator; print(orchestrator.__file__)", cwd=lab.project
    )
    assert where.startswith(str(environment))


def test_the_plain_install_declares_what_it_imports_and_no_torch():
    required = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.sub(r"[-_.]", "", re.match(r"[\w.-]+", line)[0]) for line in required}
    imported = set()
    for source in (CHECKOUT / "orchestrator").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            imported.update(name.split(".")[0] for name in names)
    providers = importlib.metadata.packages_distributions()
    providers |= {"compression": ["backports.zstd"], "backports": ["backports.zstd"]}  # standard from Python 3.14
    standard = sys.stdlib_module_names - {"compression"}
    needed = {providers[name][0] for name in imported - {"orchestrator", "trainonce", *standard}}

    # Starlette comes with FastAPI, and pydantic-core with pydantic.
    # The rest come with extras, and are imported only where they are found.
    others = {"starlette", "pydanticcore", "apprise", "tensorstore", "tokenizers", "huggingfacehub"}
    assert {re.sub(r"[-_.]", "", name.lower()) for name in needed} - others == declared - {"pip"}  # which is run
