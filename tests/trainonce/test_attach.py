"""The calls, outside a managed job."""

import ast
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import trainonce
from trainonce import Run

PACKAGE = Path(trainonce.__file__).parent
LOOP = """
    for update in run.updates(int(sys.argv[1])):
        print(update, end=" ")
        if run.should_save():
            with run.saving() as folder:
                (folder / str(run.rank)).write_text(str(update))
"""


def launch(folder, body, *arguments, ranks=1):
    """Run with no site-packages, so that only the standard library is there."""
    script = "import sys, trainonce\nrun = trainonce.attach(every=4)\n" + textwrap.dedent(body)
    processes = [
        subprocess.Popen(
            [sys.executable, "-S", "-c", script, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(PACKAGE.parent), "RANK": str(rank), "WORLD_SIZE": str(ranks)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in reversed(range(ranks))
    ]
    return [process.communicate(timeout=120) for process in reversed(processes)]


def test_the_package_needs_only_the_standard_library_of_python_3_10():
    for source in PACKAGE.rglob("*.py"):
        tree = ast.parse(source.read_text(), feature_version=(3, 10))
        tree.body = [
            each for each in tree.body if not (isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")
        ]
        for node in ast.walk(tree):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) else []
            assert {name.split(".")[0] for name in modules} <= {"trainonce", *sys.stdlib_module_names}, source


def test_ranks_save_together_in_a_local_folder_and_resume_from_it(tmp_path):
    assert [out for out, _ in launch(tmp_path, LOOP, 6, ranks=3)] == ["1 2 3 4 5 6 "] * 3
    assert [out for out, _ in launch(tmp_path, LOOP, 8, ranks=3)] == ["7 8 "] * 3
    assert [out for out, _ in launch(tmp_path, LOOP, 8, ranks=3)] == [""] * 3
    assert {path.name for path in (tmp_path / "trainonce-output/checkpoint-8").iterdir()} >= {"0", "1", "2"}


def test_it_falls_back_and_says_so_but_never_starts_over(tmp_path):
    launch(tmp_path, LOOP, 6)
    (tmp_path / "trainonce-output/checkpoint-6/0").write_text("7")
    [(out, err)] = launch(tmp_path, LOOP, 5)
    assert (out, "0 has changed" in err) == ("5 ", True)

    for damaged in (tmp_path / "trainonce-output").glob("checkpoint-*/0"):
        damaged.unlink()
    [(out, err)] = launch(tmp_path, LOOP, 9)
    assert (out, "No checkpoint" in err) == ("", True)


def test_a_changed_term_is_refused_with_both_values(tmp_path):
    launch(tmp_path, "run.declare(batch=8)" + textwrap.dedent(LOOP), 2)
    [(out, err)] = launch(tmp_path, "run.declare(batch=16)" + textwrap.dedent(LOOP), 4)
    assert (out, "batch was 8 and is now 16" in err) == ("", True)


def test_a_conclusion_is_saved_and_stands_until_the_total_changes_and_a_crash_is_none(tmp_path):
    body = """
        for update in run.updates(int(sys.argv[1])):
            print(update, end=" ")
            if update == int(sys.argv[2]):
                run.conclude()
            if run.should_save():
                with run.saving(background=True) as folder:
                    (folder / str(run.rank)).write_text(str(update))
            assert update != int(sys.argv[3])
    """
    runs = [(20, 0, 4), (20, 6, 6), (20, 0, 0), (8, 0, 0)]  # the total, where it concludes, and where it crashes
    said = [{out for out, _ in launch(tmp_path, body, *each, ranks=2)} for each in runs]
    assert said == [{"1 2 3 4 "}, {"5 6 "}, {""}, {"7 8 "}]


def test_a_save_that_raises_publishes_nothing(tmp_path):
    body = """
        for update in run.updates(1):
            with run.saving() as folder:
                (folder / "half").write_text("x")
                raise OSError("disk")
    """
    assert "OSError: disk" in launch(tmp_path, body)[0][1]
    assert not list((tmp_path / "trainonce-output").glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("for update in run.updates(9):\n  if run.rank == 0:\n    with run.saving(): pass", "Rank 1"),
        ("for update in run.updates(1):\n  with run.saving(): pass", "Nothing was written"),
        ("for update in run.updates(1): run.report(update - 1, loss=1)", "updates count from 1"),
        ("for update in run.updates(1): run.report(update, loss=[1, 2])", "single numbers"),
        ("list(run.updates(1)); list(run.updates(2))", "called twice"),
    ],
)
def test_misuse_is_an_error_and_not_a_hang(tmp_path, body, complaint):
    assert complaint in launch(tmp_path, body, ranks=2)[0][1]


def test_of_another_ranks_numbers_only_a_loss_that_is_not_finite_is_reported():
    link = mock.Mock(rank=1, resumed_from=5)
    run = Run(link)
    run.report(5, loss=2.0, norm=float("inf"))
    run.report(5, loss=float("nan"), norm=1.0)
    assert link.report.call_args_list == [mock.call(5, {"loss": "NaN"})]
