"""The loss in pieces against the plain one, and packed rows against records by themselves, on real models."""

import pytest

pytestmark = pytest.mark.frameworks
WORDS, LENGTH = 301, 200


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    import torch

    from trainer import losses

    monkeypatch.setitem(losses.PIECE, "cpu", 128 * WORDS)
    torch.manual_seed(0)
    return torch


def model_of(kind):
    import transformers

    from trainer.gpt import Gpt

    if kind == "gpt":
        return Gpt(layers=1, width=16, heads=2, context=LENGTH, dropout=0.0, vocabulary=WORDS)
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {
        "gpt2": {"bos_token_id": 0, "eos_token_id": 0},  # its head is tied
        "phi": {"intermediate_size": 16},  # its head has a bias
        "gemma2": {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 0.1},
        "bloom": {},  # it takes no positions
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **more[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def outcome(loss, model, batch):
    model.zero_grad()
    (value := loss(model, batch)).backward()
    return value.detach(), {name: each.grad for name, each in model.named_parameters()}


def largest_made(torch, action):
    """The most elements of any tensor in fp32."""
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **(kwargs or {}))
            sizes.append(made.numel() if torch.is_tensor(made) and made.dtype == torch.float32 else 0)
            return made

    with Noting():
        action()
    return max(sizes)


def rows_of(torch):
    given, wanted = torch.randint(WORDS, (2, 3, LENGTH))
    wanted[0, :150] = wanted[2] = -100
    return given, wanted


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(("kind", "is_plain"), [("gpt", True), ("gpt2", True), ("phi", True), ("gemma2", False)])
def test_the_loss_in_pieces_has_the_plain_ones_value_and_gradients(torch, monkeypatch, kind, is_plain, as_on_a_gpu):
    from trainer.losses import NextTokenLoss, plain_head

    if as_on_a_gpu:
        monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: False)
    model, batch = model_of(kind), rows_of(torch)
    loss, head = NextTokenLoss(model), plain_head(model, torch.device("cpu"))
    plain = outcome(loss, model, batch)

    loss.use_pieces(head)

    assert (head is not None) == is_plain
    torch.testing.assert_close(outcome(loss, model, batch), plain, rtol=1e-4, atol=1e-7)
    with torch.no_grad():
        torch.testing.assert_close(loss(model, batch), plain[0])


@pytest.mark.parametrize(("precision", "with_head"), [("float32", True), ("bfloat16", True), ("bfloat16", False)])
def test_it_never_holds_all_logits_in_fp32(torch, precision, with_head):
    from trainer.losses import NextTokenLoss

    model, batch = model_of("gpt").to(getattr(torch, precision)), rows_of(torch)
    loss = NextTokenLoss(model)
    assert largest_made(torch, lambda: outcome(loss, model, batch)) == 3 * LENGTH * WORDS

    loss.use_pieces(model.lm_head if with_head else None)

    assert largest_made(torch, lambda: outcome(loss, model, batch)) <= 128 * WORDS


@pytest.mark.parametrize("kind", ["gpt", "gpt2", "gemma2"])
def test_packed_and_padded_records_teach_what_they_would_by_themselves(torch, kind):
    from trainer.data import rows
    from trainer.losses import NextTokenLoss

    model = model_of(kind)
    loss, records = NextTokenLoss(model), [tuple(torch.randint(WORDS, (2, n))) for n in (5, 30, 1, 40, 9, 12)]
    packed = rows.collate(rows.pack(records, 50))
    plain = outcome(loss, model, rows.collate(records))

    assert (packed[0].shape, rows.keeps_records_apart(model, torch.device("cpu"))) == ((2, 50), True)
    for batch in (packed, rows.padded(packed, 3, 60), rows.padded(rows.collate(records), 7, LENGTH)):
        torch.testing.assert_close(outcome(loss, model, batch), plain, rtol=1e-4, atol=1e-7)


def test_a_model_that_would_let_packed_records_see_each_other_is_found_out(torch):
    from trainer.data import rows

    assert not rows.keeps_records_apart(model_of("bloom"), torch.device("cpu"))


def test_the_flops_are_those_that_torch_counts(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from trainer.flops import counter_for
    from trainer.losses import NextTokenLoss

    for model in map(model_of, ("gpt", "gpt2")):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counted:
            outcome(NextTokenLoss(model), model, rows_of(torch))
        assert 3 * counter_for(model)(LENGTH) == pytest.approx(counted.get_total_flops(), rel=0.02)


def test_a_card_is_known_by_whole_words_of_its_name():
    from trainer.flops import peak_of

    cards = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"]
    assert list(map(peak_of, cards)) == [989e12, 756e12, 312e12, None]


def test_a_model_that_gives_no_logits_is_told_what_to_give(torch):
    from trainer.losses import NextTokenLoss

    for output, found in {(None, None): "a tuple", torch.zeros(3, 1, WORDS): r"the shape \[3, 1, 301\]"}.items():
        with pytest.raises(TypeError, match=f"logits of every token.* and gave {found}"):
            NextTokenLoss(None)(lambda _, output=output: output, rows_of(torch))


def test_packing_holds_for_validation_and_for_the_batch_that_is_tried(tmp_path):
    from support.trainers import describe

    from trainer.data.batches import Batches
    from trainer.task import build_task

    (tmp_path / "r.jsonl").write_text('{"text": "seals"}\n' * 400)
    batch = {"micro": 1, "accumulation": 8, "pack": True}
    settings = describe(tmp_path, data="r.jsonl", validation="r.jsonl", batch=batch)
    settings["batch"]["global"] = 8
    batches = Batches(build_task(None, settings), settings, 0, 1)

    assert [each.batch[0].shape for each in (*batches[1], *batches.for_validation(16))] == [(1, 16)] * 6
    assert (batches.largest()[2] == 0).sum() == 2
