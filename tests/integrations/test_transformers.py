"""The Hugging Face Trainer on 1, 2 and 3 real ranks, beside the plain Trainer on one."""

import gc
import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

ROWS, STOP, STEPS = 37, 5, 8  # 12 rows a step, so an epoch has 4, and the last has one row.
KINDS = ("language", "classifier", "own loss")


def rows_for(kind, count):
    random = np.random.default_rng(0)
    texts = [random.integers(1, 16, size).tolist() for size in random.integers(2, 9, count)]
    return [
        {"input_ids": text, "labels": text if kind == "language" else text[0] % 3, "unused": "a"}
        for text in texts
    ]


def collate(rows):
    def padded(name, value):
        values = [torch.as_tensor(row[name]) for row in rows]
        if not values[0].ndim:
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


def model_for(kind):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.3}
    if kind == "language":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForSequenceClassification(hf.BertConfig(**sizes, **dropout, num_labels=3))


def trainer_for(kind, folder, *, data=None, model=None, mixin=True, **arguments):
    import transformers as hf

    from feedline.integrations.transformers import LoaderMixin

    class Base(*[LoaderMixin] * mixin, hf.Trainer):
        pass

    class OwnLoss(Base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

    defaults = {
        "per_device_train_batch_size": 6 // fl.topology().world_size,
        "gradient_accumulation_steps": 2,
        "per_device_eval_batch_size": 4,
        "max_steps": STEPS,
        "save_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
    }
    args = hf.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | arguments
    )
    data = rows_for(kind, ROWS) if data is None else data
    trainer = (OwnLoss if kind == "own loss" else Base)(
        model or model_for(kind), args, collate, data
    )
    if kind == "own loss":
        trainer.model_accepts_loss_kwargs = False
    return trainer


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return torch.cat([p.flatten() for p in trainer.model.parameters()]).tolist()


def predicted(trainer, data):
    output = trainer.predict(data)
    mask = output.label_ids[..., None] != -100  # What a model says at a padded place may differ.
    return output.metrics["test_loss"], output.label_ids, output.predictions * mask


def run_rank(rank, world_size, folder):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    os.environ.update(zip(names, map(str, (rank, rank, world_size, world_size)), strict=True))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    store = (folder / f"store-{world_size}").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size, rank)
    found = {}
    for kind in KINDS:
        # Each world goes on from the one before. The size per device suits 2 ranks, but not 3.
        before = folder / kind / str(world_size - 1) / f"checkpoint-{2 * world_size - 3}"
        trainer = trainer_for(kind, folder / kind / str(world_size), per_device_train_batch_size=3)
        for count in (41, 43):  # A plain Trainer that has predicted goes on to train without DDP.
            found[kind, count] = predicted(trainer, rows_for(kind, count))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found[kind] = trained(trainer, before)
        found[kind, "loss"] = trainer.state.log_history[-1]["train_loss"]
        found["warned"] = any("12 rows in an optimizer step" in str(w.message) for w in caught)
    # A DDP model that outlives the group ends gloo's threads under the GIL, which can deadlock.
    del trainer
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def alone(folder):
    """The weights after an undisturbed run in one process."""
    return {kind: trained(trainer_for(kind, folder / kind / "1")) for kind in KINDS}


@pytest.fixture(scope="module")
def worlds(folder, alone, pytestconfig, frameworks_python):
    """What each rank found, of 2 that resume at step 1, and of 3 that resume theirs at step 3."""
    context, found = multiprocessing.get_context("spawn"), {}
    with pytest.MonkeyPatch.context() as patch, frameworks_python.as_executable():
        patch.syspath_prepend(pytestconfig.rootpath)
        for size in (2, 3):
            with ProcessPoolExecutor(size, context) as pool:
                found[size] = list(pool.map(run_rank, range(size), [size] * size, [folder] * size))
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumed_mid_epoch_on_more_then_fewer_ranks_is_the_undisturbed_run(
    kind, worlds, alone, folder, tmp_path
):
    expected = pytest.approx(alone[kind], abs=1e-4)
    assert [found[kind] for size in (2, 3) for found in worlds[size]] == [expected] * 5
    assert [worlds[size][0]["warned"] for size in (2, 3)] == [False, True]
    whole_steps = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    trainer = trainer_for(kind, tmp_path, **whole_steps)
    assert trained(trainer, folder / kind / "3" / f"checkpoint-{STOP}") == expected


@pytest.mark.parametrize("kind", KINDS)
def test_every_rank_reports_the_loss_of_all_rows(kind, worlds, folder, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    loss = trainer.train(str(folder / kind / "1" / "checkpoint-1")).training_loss
    assert [found[kind, "loss"] for found in worlds[2]] == pytest.approx([loss] * 2, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulated_steps_are_the_plain_trainers_on_whole_batches(kind, tmp_path):
    options = {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    whole_steps = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    plain = trained(trainer_for(kind, tmp_path, mixin=False, **options, **whole_steps))
    assert trained(trainer_for(kind, tmp_path, **options)) == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("count", [41, 43])
@pytest.mark.parametrize("kind", KINDS)
def test_every_rank_evaluates_each_row_once(kind, count, worlds, tmp_path):
    plain = trainer_for(kind, tmp_path, mixin=False, per_device_eval_batch_size=count)
    loss, labels, logits = predicted(plain, rows_for(kind, count))
    for found in [*worlds[2], *worlds[3]]:
        assert found[kind, count][0] == pytest.approx(loss, rel=1e-5)
        np.testing.assert_array_equal(found[kind, count][1], labels)
        np.testing.assert_allclose(found[kind, count][2], logits, atol=1e-4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows_for("language", ROWS))


def own_loader(size=6, seed=0, **options):
    rows = rows_for("language", ROWS)
    table = fl.Table({name: [row[name] for row in rows] for name in ("input_ids", "labels")})
    return fl.Loader(table, global_batch_size=size, shuffle=True, seed=seed, **options)


@pytest.mark.parametrize("data", [own_loader, Stream])
@pytest.mark.parametrize("step", [4, STOP])
def test_a_loader_of_ones_own_and_a_stream_resume_bit_for_bit(data, step, tmp_path):
    options = {"restore_callback_states_from_checkpoint": True}
    whole = trained(trainer_for("language", tmp_path, data=data(), **options))
    trainer = trainer_for("language", tmp_path / "resumed", data=data(), **options)
    assert trained(trainer, tmp_path / f"checkpoint-{step}") == whole
    assert trained(trainer, tmp_path / "resumed" / f"checkpoint-{step + 1}") == whole
    assert len(trainer.predict(data()).predictions) == ROWS


@pytest.mark.parametrize("kind", ["language", "classifier", "no kwargs"])
def test_a_tables_loss_is_that_of_its_unpadded_examples(kind, tmp_path):
    class Strict(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model_for("classifier")

        def forward(self, input_ids, labels, attention_mask=None):
            return self.inner(input_ids, attention_mask, labels=labels)

    rows = rows_for(kind, 6)
    table = fl.Table({name: [row[name] for row in rows] for name in ("input_ids", "labels")})
    options = {"max_steps": 1, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    model = Strict() if kind == "no kwargs" else None
    trainer = trainer_for(kind, tmp_path, data=fl.Loader(table, 6), model=model, **options)
    alone = [{name: torch.tensor([row[name]]) for name in table.columns} for row in rows]
    losses = [trainer.model(**row).loss.item() for row in alone]
    targets = [len(row["labels"]) - 1 for row in rows] if kind == "language" else None
    expected = pytest.approx(np.average(losses, weights=targets), rel=1e-5)
    assert trainer.evaluate(fl.Loader(table, 4))["eval_loss"] == expected
    assert trainer.train().training_loss == expected


def test_named_datasets_are_evaluated_between_steps_that_they_do_not_disturb(tmp_path, alone):
    trainer = trainer_for("language", tmp_path, save_strategy="no")
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 3
    trainer.eval_dataset = {"rows": rows_for("language", 5), "loader": own_loader()}
    trainer.compute_metrics = lambda found: {"count": len(found.predictions)}
    assert trained(trainer) == alone["language"]
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    assert (logged["eval_rows_count"], logged["eval_loader_count"]) == (5, ROWS)


def test_a_resume_that_would_lose_or_repeat_rows_is_refused(tmp_path):
    def resume(data, **options):
        trainer = trainer_for("language", tmp_path / "resumed", data=data, **options)
        return trained(trainer, checkpoint)

    checkpoint = tmp_path / f"checkpoint-{STOP}"
    trained(trainer_for("language", tmp_path, data=own_loader()))
    with pytest.raises(fl.FeedlineError, match="keep the product"):
        resume(own_loader(8))
    with pytest.raises(fl.FeedlineError, match="seed"):
        resume(own_loader(seed=1))

    state = json.loads((path := checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["FeedlinePosition"]
    path.write_text(json.dumps(state))
    with pytest.raises(fl.FeedlineError, match="ignore_data_skip=True"):
        resume(own_loader())
    assert resume(own_loader(), ignore_data_skip=True)

    trained(trainer_for("language", tmp_path, data=fl.Loader(Stream(), 6, collate_fn=collate)))
    with pytest.raises(fl.FeedlineError, match="repeat=True"):
        resume(fl.Loader(Stream(), 6, collate_fn=collate))


@pytest.mark.parametrize(
    "argument", [{"batch_eval_metrics": True}, {"train_sampling_strategy": "group_by_length"}]
)
def test_an_argument_that_it_cannot_honour_is_named(argument, tmp_path):
    with pytest.raises(fl.FeedlineError, match=f"does not support {next(iter(argument))}="):
        trainer_for("language", tmp_path, **argument).train()


def test_a_loader_that_accumulates_by_itself_is_refused(tmp_path):
    with pytest.raises(fl.FeedlineError, match="set gradient_accumulation_steps"):
        trainer_for("language", tmp_path, data=own_loader(batch_size=2)).train()
