"""A model that is fed a Pack learns what it would learn from the examples one by one."""

import copy

import numpy as np
import pytest
import torch

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

RANDOM = np.random.default_rng(0)
IDS = [RANDOM.integers(1, 16, size).astype(np.uint16) for size in RANDOM.integers(3, 9, 12)]
LABELS = [np.where(np.arange(len(ids)) < 2, -100, ids.astype(np.int32)) for ids in IDS]
TABLE = fl.Table({"input_ids": IDS, "labels": LABELS, "tokens": IDS, "attention_mask": IDS})


def model_for(kind, **settings):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings |= {"intermediate_size": 8, "initializer_range": 0.3}
    if kind == "gpt2":
        settings |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    if kind == "lfm2":  # Its convolution reaches into the example before.
        sizes |= {"num_hidden_layers": 2, "num_key_value_heads": 1, "full_attn_idxs": [1]}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes, **settings))


def trainer_for(model, data, folder, collator=None, own_loss=None):
    import transformers as hf

    from feedline.integrations.transformers import LoaderMixin

    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=16,
        max_steps=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        use_cache=True,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    members = {"compute_loss": own_loss} if own_loss else {}
    return type("Own", (LoaderMixin,), members)(model, arguments, collator, data)


def plain_loss(model, labels):
    """The mean over all labels, with each example in a call of its own."""
    logits = [model(torch.tensor(ids[None].astype(int))).logits[0, :-1] for ids in IDS]
    targets = torch.tensor(np.concatenate([each[1:] for each in labels]).astype(int))
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets)


@pytest.mark.parametrize(
    ("kind", "attention", "columns", "as_loader"),
    [
        ("llama", "sdpa", ["input_ids", "labels", "tokens", "attention_mask"], False),
        ("llama", "eager", ["input_ids", "labels", "tokens", "attention_mask"], True),
        ("gpt2", "sdpa", ["tokens"], False),
        ("gpt2", "eager", ["input_ids"], True),
    ],
)
def test_loss_and_step_are_those_of_the_examples(kind, attention, columns, as_loader, tmp_path):
    model = model_for(kind, attn_implementation=attention)
    expected = copy.deepcopy(model)
    (loss := plain_loss(expected, LABELS if "labels" in columns else IDS)).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    pack = fl.Pack(TABLE, columns, 20, whole=True)
    assert len(pack) < len(IDS) / 2
    data = fl.Loader(pack, global_batch_size=16) if as_loader else pack
    given = set()
    model.register_forward_pre_hook(lambda _, args, named: given.update(named), with_kwargs=True)
    trainer = trainer_for(model, data, tmp_path)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert given == {"input_ids", "labels", "position_ids", "use_cache", "num_items_in_batch"}


def test_an_own_loss_gets_the_positions_and_keeps_its_columns(tmp_path):
    def own_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert torch.equal(inputs.pop("tokens").long(), inputs["input_ids"])
        return model(**inputs).loss

    model, pack = model_for("llama"), fl.Pack(TABLE, list(TABLE.columns), 20, whole=True)
    loss = plain_loss(model, LABELS).item()
    trainer = trainer_for(model, fl.Loader(pack, 16), tmp_path, own_loss=own_loss)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("kind", "reason"), [("bloom", "takes no"), ("lfm2", "affect the next")])
def test_a_model_that_cannot_keep_examples_apart_is_refused(kind, reason, tmp_path):
    def collate(rows):
        ids = torch.tensor(np.array([row["input_ids"] for row in rows], int))
        return {"input_ids": ids, "labels": ids}

    pack = fl.Pack(TABLE, "input_ids", 20, separator=0)
    with pytest.raises(fl.ModelError, match=f"{reason}.*leave 'input_ids_positions' out"):
        trainer_for(model_for(kind), pack, tmp_path).train()
    trainer_for(model_for(kind), pack, tmp_path, collate).train()
