"""The built-in trainer as an arm: a Hugging Face model, a factory, and a longer schedule."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks
CHAT = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}{{ '<assistant> ' if "
    "add_generation_prompt }}"
)
WORDS = ["</s>", "?", "<user>", "<assistant>", "one", "two", "three", "four"]


def tiny_model(folder):
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=CHAT)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=16, tie_word_embeddings=True, **sizes
    )
    transformers.set_seed(0)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return tokenizer


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def test_only_what_the_assistant_says_or_completes_is_learnt(tmp_path):
    from trainer.data.sources import Records

    records = [
        chat("one", "two", "three", "four"),
        {"prompt": "one two", "completion": "three"},
        {"text": "one two"},
        {"tokens": [4]},
    ]
    (tmp_path / "r.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, records)).encode())
    source = Records(str(tmp_path / "r.jsonl"), "text", 16, tiny_model(tmp_path))

    learnt = [[WORDS[token] for token in source[n][1] if token >= 0] for n in range(len(source))]

    assert learnt == [["two", "</s>", "four", "</s>"], ["three", "</s>"], ["two", "</s>"], []]


def test_a_hugging_face_model_is_tuned_in_two_chunks_and_loads_from_final_and_from_its_export(lab, forked):
    import transformers

    tiny_model(lab.project / "model")
    lab.write("chats.jsonl", "\n".join(json.dumps(chat(WORDS[4 + n % 3], WORDS[5 + n % 3])) for n in range(30)))
    lab.write("zero.json", '{"train_batch_size": "auto", "zero_optimization": {"stage": 2, "overlap_comm": false}}')
    trainer = {
        "model": {"hf": "model"},
        "data": "chats.jsonl",
        "validation": {"path": "chats.jsonl", "every": 1},
        "optimizer": {"name": "muon", "lr": 0.05, "adamw_lr": 0.05},
        "schedule": {"updates": 16, "kind": "wsd"},
        "batch": {"micro": 2},
        "deepspeed": "zero.json",
    }
    lab.campaign(trainer=trainer, resources={"ranks": 2}, until="1 epoch")
    assert "30 samples, or 8 updates an epoch" in lab.submit().out
    assert lab.wait()["update"] == 8
    assert "would run out after update 8" in lab.cli("amend", "a", "--set", "until=2 epochs", expect=2).err
    lab.cli(
        "amend",
        "a",
        "--set",
        "until=2 epochs",
        "--set",
        "trainer.epochs=2",
        "--set",
        "trainer.activation_checkpointing=true",
    )
    shown = lab.wait()
    lab.cli("export", "a", "--out", lab.folder / "served")

    losses = [each["metrics"]["val_loss"] for each in lab.json("updates", "a")]
    assert (len(losses), losses[-1] < losses[0] / 2, shown["warnings"]) == (16, True, [])
    assert lab.json("verify", shown["output"])["latest"].endswith("checkpoint-16")
    for folder in (Path(shown["output"], "final"), lab.folder / "served"):
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        prompt = transformers.AutoTokenizer.from_pretrained(folder)("<user> two </s> <assistant>", return_tensors="pt")
        assert (WORDS[model(prompt["input_ids"]).logits[0, -1].argmax()], any(loading.values())) == ("three", False)


def test_a_factory_whose_data_would_run_out_fails_before_any_update(lab, forked):
    lab.write(
        "src/mine/task.py",
        "import torch\ndef build(): return {'model': torch.nn.Linear(1, 1), 'data': range(5), 'loss': None}",
    )
    lab.campaign(trainer={"model": {"factory": "mine.task:build"}, "schedule": {"updates": 9}})
    lab.submit()
    assert "would run out after update 5" in lab.wait("failed")["reason"]
    assert lab.outcomes() == ["refused"]


def test_a_finished_schedule_is_lengthened_by_editing_the_file(lab, forked):
    def submit(updates, *options, expect=0):
        lab.campaign(trainer={"data": "corpus.txt", "schedule": {"updates": updates}})
        return lab.submit(*options, expect=expect)

    lab.write("corpus.txt", "some text " * 500)
    submit(12)
    lab.wait()
    assert "`--accept REASON`" in submit(24, expect=3).err

    submit(24, "--accept", "it was still improving")

    shown = lab.wait()
    assert [each["update"] for each in lab.json("updates", "a")] == list(range(1, 25))
    assert (len(shown["attempts"]), ["was lengthened" in each for each in shown["warnings"]]) == (1, [True])
