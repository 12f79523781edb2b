"""The wheels that a cluster needs: this very trainonce, a pip, and the libraries for that cluster's Python."""

import base64
import csv
import hashlib
import io
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import trainonce
from orchestrator.bundled import bundled
from orchestrator.errors import ImpossibleError
from orchestrator.sdk.ssh.release import PACKAGES

_TOP = Path(trainonce.__file__).parents[1]
_BUNDLED = ("migrations", "slurm_templates")
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class ClusterPlatform:
    python: str
    machine: str
    glibc: str | None
    has_slurm: bool

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine} with {f'glibc {self.glibc}' if self.glibc else 'musl'}"

    @property
    def tags(self) -> list[str]:
        """pip takes a platform for itself alone, and not for the older ones that it can run."""
        if not self.glibc:
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (2, 1)]
        minors = range(int(self.glibc.split(".")[1]), 4, -1)
        names = (name for minor in minors for name in (f"manylinux_2_{minor}", _OLD_TAGS.get(minor)) if name)
        return [f"{name}_{self.machine}" for name in names]

    def needs(self, requirements: Iterable[str]) -> list[str]:
        """Without their markers, which pip would judge by this machine."""
        there = {
            "python_version": ".".join(self.python.split(".")[:2]),
            "python_full_version": self.python,
            "platform_machine": self.machine,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "extra": "",
        }
        needed = [each for each in map(Requirement, requirements) if not each.marker or each.marker.evaluate(there)]
        for each in needed:
            each.marker = None
        return [*map(str, needed)]


def our_requirements() -> list[str]:
    """A checkout's metadata is as old as its last `pip install`, so its pyproject.toml counts."""
    if bundled("migrations").parent != _TOP:
        return metadata.requires("trainonce") or []
    project = tomllib.loads((_TOP / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].items()
    return [*project["dependencies"], *(f"{each}; extra == '{name}'" for name, more in extras for each in more)]


def our_wheel(folder: Path) -> Path:
    places = {
        **{name: _TOP / name for name in PACKAGES},
        **{f"orchestrator/_bundled/{n}": bundled(n) for n in _BUNDLED},
    }
    files = {
        f"{name}/{path.relative_to(place).as_posix()}": path.read_bytes()
        for name, place in places.items()
        for path in place.rglob("*")
        if path.is_file() and not any(part[0] == "." or part == "__pycache__" for part in path.relative_to(place).parts)
    }
    installed, info = metadata.distribution("trainonce"), f"trainonce-{trainonce.__version__}.dist-info"
    fields = [
        *("Metadata-Version: 2.1", "Name: trainonce", f"Version: {trainonce.__version__}"),
        *(f"Provides-Extra: {each}" for each in installed.metadata.get_all("Provides-Extra", [])),
        *(f"Requires-Dist: {each}" for each in our_requirements()),
    ]
    files[f"{info}/METADATA"] = "\n".join([*fields, ""]).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: trainonce\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for name in ("entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    return _pack(folder, info, "py3-none-any", files)


def repack(name: str, folder: Path) -> Path:
    """A wheel of a library that is installed here."""
    installed = metadata.distribution(name)
    paths = [path for path in installed.files or () if path.parts[0] != ".." and path.suffix != ".pyc"]
    if not (wheel := installed.read_text("WHEEL")) or not paths:
        raise ImpossibleError(
            f"This machine's {name} does not list its files. Install trainonce in a virtual environment, with pip."
        )
    info = next(path.parts[0] for path in paths if path.parts[0].endswith(".dist-info"))
    of_this_install = {f"{info}/{each}" for each in ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")}
    files = {str(path): path.read_binary() for path in paths if str(path) not in of_this_install}
    tag = [line.removeprefix("Tag: ") for line in wheel.splitlines() if line.startswith("Tag: ")][-1]
    return _pack(folder, info, tag, files)


def download(requirements: Sequence[str], platform: ClusterPlatform, folder: Path) -> None:
    """With this machine's pip, as the user has set it up. No code of theirs runs here."""
    command = [
        *(sys.executable, "-P", "-m", "pip", "download", "--quiet", "--no-input", "--disable-pip-version-check"),
        *("--only-binary", ":all:", "--implementation", "cp", "--python-version", platform.python.rstrip("+")),
        *(word for tag in platform.tags for word in ("--platform", tag)),
        *("--dest", str(folder), "--find-links", str(folder), "--", *requirements),
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[-1:]).removeprefix("ERROR: ")
        raise ImpossibleError(
            f"Neither the cluster nor this machine can fetch the libraries for {platform}: {said}. Check that "
            "`pip download` works here, or choose another Python with `trainonce cluster add --python`."
        )


def _pack(folder: Path, info: str, tag: str, files: Mapping[str, bytes]) -> Path:
    path, record = folder / f"{info.removesuffix('.dist-info')}-{tag}.whl", io.StringIO()
    rows = csv.writer(record)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
        for name, data in sorted(files.items()):
            wheel.writestr(name, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            rows.writerow([name, f"sha256={digest}", len(data)])
        rows.writerow([f"{info}/RECORD", "", ""])
        wheel.writestr(f"{info}/RECORD", record.getvalue())
    return path
