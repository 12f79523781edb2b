import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("forked")
BUILD = """
import sys
from trainonce import startup
from trainonce.patches import builds
builds.STALE, builds.BEAT = 1.0, 0.1
builds.cpu_kind = lambda: sys.argv[1]
startup.run("")
from torch.utils import cpp_extension
cpp_extension.load("tiny", [sys.argv[2]], is_python_module=False)
"""


def test_a_lock_left_by_a_killed_build_is_taken_over_and_unlike_cpus_share_no_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "tiny.cpp").write_text("int tiny() { return 1; }")
    (tmp_path / "cpu-amd/tiny").mkdir(parents=True)
    (tmp_path / "cpu-amd/tiny/lock").touch()

    jobs = [
        subprocess.Popen([sys.executable, "-c", BUILD, kind, tmp_path / "tiny.cpp"]) for kind in ("amd", "amd", "intel")
    ]

    assert [job.wait(120) for job in jobs] == [0, 0, 0]
    assert sorted(path.parent.parent.name for path in tmp_path.rglob("tiny.so")) == ["cpu-amd", "cpu-intel"]
    assert not list(tmp_path.rglob("lock*"))
