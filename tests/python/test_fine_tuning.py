"""Hugging Face's libraries train a wrapped model as they do the plain one, and the training runs compiled."""

import copy

import torch
from torch.testing import assert_close

import kiln
from test_hub_models import GPT2, require

TEXTS = [
    "The kiln is fired slowly, so that the water in the clay can leave before the glaze begins to melt.",
    "A potter who hurries the cooling of a large piece will often find that it has cracked by the morning.",
    "Stoneware is fired much hotter than earthenware, and it holds water even where it has no glaze at all.",
]


def test_a_lora_fine_tuning_of_distilgpt2_follows_eagers_losses():
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(require(GPT2)), config).train()
    tokens = AutoTokenizer.from_pretrained(GPT2)(TEXTS, max_length=16, truncation=True, return_tensors="pt").input_ids

    def losses_of(one):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW([weight for weight in one.parameters() if weight.requires_grad], lr=2e-3)
        losses = []
        for step in range(8):
            batch = tokens.roll(step, 0)[:2].clone()
            optimizer.zero_grad()
            losses.append(one(input_ids=batch, labels=batch).loss)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    expected = losses_of(copy.deepcopy(model))
    fast = kiln.compile(model)
    assert_close(losses_of(fast), expected, rtol=1e-4, atol=0)
    assert expected[6] < expected[0]
    assert kiln.explain(fast).compiled_backward_passes >= 6, kiln.explain(fast)
    assert all((weight.grad is None) != weight.requires_grad for weight in fast.parameters())


def test_the_trainer_trains_compiled_on_batches_of_varying_length(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    config = BertConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    model = BertForSequenceClassification(config)
    rows = [{"input_ids": torch.randint(1, 50, (9 + i % 4 * (i % 3),)), "labels": i % 2} for i in range(48)]

    def collate(batch):
        tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
        labels = torch.tensor([row["labels"] for row in batch])
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}

    def losses_of(one, folder):
        arguments = TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=4, logging_steps=1, report_to=[], disable_tqdm=True
        )
        trainer = Trainer(one, arguments, train_dataset=rows, data_collator=collate)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses_of(copy.deepcopy(model), tmp_path / "eager")
    fast = kiln.compile(model, strict=True)
    assert_close(losses_of(fast, tmp_path / "compiled"), expected, rtol=1e-4, atol=0)
    assert kiln.explain(fast).compiled_backward_passes >= len(expected) // 2, kiln.explain(fast)
    [checkpoint] = (tmp_path / "compiled").glob("checkpoint-*")
    assert_close(BertForSequenceClassification.from_pretrained(checkpoint).state_dict(), model.state_dict())
