import pytest

from trainonce.hooks.own_source import first_use


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ('"""Set WORLD_SIZE."""\n# or world_size\nlogger.warning(f"n_gpu: {args.n_gpu}")\nprint(world_size)', None),
        ('print(1)\nsteps = 32 // int(os.environ["WORLD_SIZE"])', 2),
        ("print(1)\n\nargs.steps //= torch.cuda.device_count()", 3),
        ("from helpers import get_world_size as ranks", 1),
    ],
)
def test_the_number_of_ranks_counts_as_read_unless_it_is_only_told(source, line):
    assert first_use(source.encode("utf-8-sig")) == line
