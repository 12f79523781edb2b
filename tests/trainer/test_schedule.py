import pytest

from trainer.schedule import rate_factor


@pytest.mark.parametrize(
    ("kind", "decay", "rates"),
    [
        ("cosine", None, [2.5e-6, 5e-6, 2.86e-6, 6.076e-7, 5e-7]),
        ("linear", None, [2.5e-6, 5e-6, 2.82e-6, 9.456e-7, 5e-7]),
        ("constant", None, [2.5e-6, 5e-6, 5e-6, 5e-6, 5e-6]),
        ("wsd", 1480, [2.5e-6, 5e-6, 5e-6, 2.75e-6, 5e-7]),
    ],
)
def test_a_schedule_warms_up_and_decays_to_its_floor(kind, decay, rates):
    found = [5e-6 * rate_factor(update, kind, 7704, 232, decay, 0.1) for update in (116, 232, 3852, 6964, 7704)]
    assert found == pytest.approx(rates, rel=1e-3)
