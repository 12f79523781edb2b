"""An installation of trainonce that a test upgrades in place, as pip would."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from support.needs import missing

FIRST_RELEASE = "e505231"
_REPOSITORY = Path(__file__).parents[2]
_FOLDERS = ("trainonce", "orchestrator", "trainer", "migrations", "slurm_templates")


def unpack(data, folder, only=""):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # Debian 12's Python 3.11.2 has none
        archive.extractall(folder, [each for each in archive if each.name.startswith(only)])


class Installation:
    """What `lab.process` and every job find as installed. `lab.cli` stays the working tree's."""

    def __init__(self, lab, monkeypatch):
        self.folder = lab.folder / "installed"
        self.folder.mkdir()
        monkeypatch.setenv("PYTHONPATH", str(self.folder))

    def install_first_release(self):
        command = ["git", "-C", _REPOSITORY, "archive", FIRST_RELEASE, *_FOLDERS]
        done = subprocess.run(command, capture_output=True) if shutil.which("git") else None
        if done is None or done.returncode:
            missing(f"The commit {FIRST_RELEASE} of git's history", "git fetch --unshallow, in a clone")
        self._uninstall()
        unpack(done.stdout, self.folder)

    def install_working_tree(self):
        self._uninstall()
        for name in _FOLDERS:
            shutil.copytree(_REPOSITORY / name, self.folder / name)

    def install_what_cannot_be_imported(self):
        self._uninstall()
        for name in ("trainonce", "orchestrator", "trainer", "submitit"):
            (self.folder / name).mkdir()
            (self.folder / name / "__init__.py").write_text(f"raise SystemExit('The installed {name} was imported.')")

    def _uninstall(self):
        for name in (*_FOLDERS, "submitit"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
