import pytest

from orchestrator.model.placeholders import is_a_guess, with_resume_args


@pytest.mark.parametrize(
    ("command", "expected", "guess"),
    [
        ("train -x", "train -x R", False),
        ("train 2>&1 | tee log | cat", "train 2>&1 R | tee log | cat", False),
        ("train 'a|b' \"$(c | d)\" \\| e # f | g", "train 'a|b' \"$(c | d)\" \\| e R  # f | g", False),
        ("train \\\n  -x |\n  tee log", "train \\\n  -x R |\n  tee log", False),
        ("train &> log;", "train &> log R ;", False),
        ("env | sort; cd x && train |& tee log", "env | sort; cd x && train R |& tee log", True),
        ("# first\nprepare\ntrain\n# the end", "# first\nprepare\ntrain R \n# the end", True),
        ("train {{ resume_args }} && evaluate", "train R && evaluate", False),
        (["train", "|"], ["train", "|", "R"], False),
        (["train", "{{resume_args}}", "last"], ["train", "R", "last"], False),
    ],
)
def test_the_arguments_go_to_the_script_and_not_to_what_follows_it(command, expected, guess):
    assert (with_resume_args(command, "R"), is_a_guess(command)) == (expected, guess)
    assert "resume_args" not in str(with_resume_args(command, None))
