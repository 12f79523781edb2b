"""The metrics in what an evaluation's command wrote."""

import json

import pytest

from orchestrator.model.evaluation import MAX_METRICS, MAX_RESULT_BYTES, metrics_in


@pytest.mark.parametrize(
    ("data", "metrics"),
    [
        ('{"accuracy": 0.9, "n": 3}', {"accuracy": 0.9, "n": 3}),
        ('{"results": {"arc": {"acc,none": 0.5}}}', {"results.arc.acc,none": 0.5}),
        ('{"a": 1, "model": "x", "ok": true, "none": null, "each": [1, 2], "text": "3"}', {"a": 1}),
        ('{"a": NaN, "b": -Infinity, "c": 1e999}', {"a": "NaN", "b": "-Infinity", "c": "Infinity"}),
        (f'{{"a": -{10**400}}}', {"a": "-Infinity"}),
        ('{"loss": 1, "lr": 2, "epoch": 3}', {"eval_loss": 1, "eval_lr": 2, "eval_epoch": 3}),
        ('{"loss": 1, "eval_loss": 2}', {"eval_loss": 2}),
    ],
    ids=["flat", "nested", "not numbers", "not finite", "huge", "the training's names", "its own name wins"],
)
def test_the_numbers_of_the_object_are_the_metrics(data, metrics):
    assert metrics_in(data.encode()) == metrics


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_encoding_of_json_is_read(encoding):
    assert metrics_in('{"größe": 1}\r\n'.encode(encoding)) == {"größe": 1}


REFUSED = {
    "empty": (b"", "is not JSON"),
    "a dict as Python prints it": (b"{'accuracy': 0.9}", "is not JSON"),
    "lines": (b'{"a": 1}\n{"a": 2}\n', "is not JSON"),
    "binary": (b"\x80\x04\x95\xff", "is not JSON"),
    "deep": (b'{"a":' * 100_000, "is not JSON"),
    "a number": (b"0.9", "must be a JSON object"),
    "a list": (b'[{"a": 1}]', "must be a JSON object"),
    "no number": (b'{"accuracy": "0.9"}', "with a number in it"),
    "large": (b'{"a": 1}'.ljust(MAX_RESULT_BYTES + 1), "larger than 1 MB"),
    "many": (json.dumps(dict.fromkeys(range(MAX_METRICS + 1), 0)).encode(), "over 1,000 numbers"),
    "no name": (b'{"": 1}', "1 to 200 characters"),
    "a long name": (b'{"%s": 1}' % (b"x" * 201), "1 to 200 characters"),
    "a name that cannot be stored": (rb'{"a\u0000\ud800": 1}', "1 to 200 characters"),
}


@pytest.mark.parametrize(("data", "said"), REFUSED.values(), ids=REFUSED)
def test_anything_else_is_refused_with_the_cause(data, said):
    with pytest.raises(ValueError, match=said):
        metrics_in(data)


def test_a_result_at_the_limits_is_taken():
    data = json.dumps(dict.fromkeys(range(MAX_METRICS), 0)).encode().ljust(MAX_RESULT_BYTES)
    assert len(metrics_in(data)) == MAX_METRICS
