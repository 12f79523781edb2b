"""Some releases of transformers turn `average_tokens_across_devices` off on one rank."""

from types import SimpleNamespace

import pytest

from trainonce.hooks.hf import ranks


@pytest.mark.parametrize("averaged", [True, False])
def test_one_rank_goes_by_how_the_checkpoints_ranks_averaged_their_tokens(tmp_path, averaged):
    import torch

    torch.save(SimpleNamespace(average_tokens_across_devices=averaged), tmp_path / "training_args.bin")
    session = SimpleNamespace(world_size=1, saved_by=2, checkpoint=tmp_path)
    trainer = SimpleNamespace(args=SimpleNamespace(average_tokens_across_devices=False))
    assert ranks._averaged(session, trainer) is averaged
