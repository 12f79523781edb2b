import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.model import fields


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("45s", 45),
        ("2h30m", 9000),
        ("1.5 H", 5400),
        ("10min", 600),
        (90, 5400),
        ("10:30", 630),
        ("100:00:00", 360_000),
        ("1-4", 100_800),
        ("1-4:30", 102_600),
        ("1-04:30:15", 102_615),
        ("0", math.inf),
        ("UNLIMITED", math.inf),
    ],
)
def test_time_limits_mean_what_they_mean_to_slurm(text, seconds):
    assert fields.parse_time_limit(text) == seconds


@pytest.mark.parametrize("text", ["", "1.5", "1:", "1:2:3:4", "soon", "-5m", "0s", "5ms", True])
def test_other_time_limits_are_refused(text):
    with pytest.raises(ValueError, match="time limit"):
        fields.parse_time_limit(text)


def test_a_duration_needs_units():
    with pytest.raises(ValueError, match="units"):
        fields.parse_duration(90)


@pytest.mark.parametrize(
    ("text", "megabytes"), [("512G", 524_288), ("48Gb", 49_152), (800, 800), ("1.5GiB", 1536), ("1k", 1)]
)
def test_memory_is_in_powers_of_1024(text, megabytes):
    assert fields.parse_memory(text) == megabytes


@given(st.integers(1, 10**10))
def test_what_is_written_reads_back(number):
    assert fields.parse_time_limit(fields.format_duration(number / 1000)) == pytest.approx(number / 1000, abs=1e-6)
    assert fields.parse_memory(fields.format_memory(number)) == number


@given(st.lists(st.sampled_from([*"0159.,:- dhmsgkb", "min", "9" * 400, "\xb2", "\u0663", "inf"])).map("".join))
def test_any_text_is_an_amount_that_can_be_stored_or_a_plain_refusal(text):
    for parse, show in (
        (fields.parse_duration, fields.format_duration),
        (fields.parse_time_limit, fields.format_duration),
        (fields.parse_memory, fields.format_memory),
    ):
        try:
            amount = parse(text)
        except ValueError as error:
            assert repr(text) in str(error) or "zero" in str(error)  # noqa: PT017
        else:
            assert amount >= 0
            assert isinstance(show(amount), str)


def test_a_size_just_below_the_next_unit_is_not_shown_with_an_exponent():
    assert [fields.format_size(size) for size in (999, 999_400, 999_700)] == ["999 B", "999 kB", "1 MB"]
