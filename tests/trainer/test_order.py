import pytest

from trainonce.stages import Stage

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("by_length", [False, True])
@pytest.mark.parametrize("count", [1, 37, 64, 1003])
def test_every_epoch_has_each_sample_once_in_an_order_of_its_own(count, by_length):
    from trainer.data.order import Order

    stage, lengths = Stage(2, 11, 10**9, count, 8, 3), [number * 7919 % 1000 for number in range(count)]

    def batches(seed, epoch):
        first = stage.start + epoch * stage.per_epoch
        # A new one each time, as after a resume.
        return [
            Order(stage, seed, True, lengths if by_length else None).samples(first + n, range(8))
            for n in range(stage.per_epoch)
        ]

    orders = [batches(0, 0), batches(0, 10**6), batches(1, 0)]
    assert [sorted(sample for batch in order for sample in batch) for order in orders] == [list(range(count))] * 3
    assert count < 3 or orders[0] != orders[1] != orders[2] != orders[0]
    assert [sum(map(len, orders[0][:n])) for n in range(1, 3)] == [min(count, stage.used(10 + n)) for n in range(1, 3)]
    if count > 1000:
        padding = sum(max(lengths[each] for each in batch) * len(batch) for batch in orders[0]) / sum(lengths)
        assert (padding < 1.1) == by_length
