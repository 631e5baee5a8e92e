"""Fine-tune a chat model with the Hugging Face Trainer, on whole conversations packed into rows.

    python examples/trainer_chat.py run --chats chats/ --model HuggingFaceTB/SmolLM2-135M-Instruct

Each row of the files has `messages`, a list with a `role` and a `content` for each turn. The model
learns the assistant's turns, and attends within each conversation. The same command continues from
the last checkpoint, and under torchrun it does so on any number of ranks.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import feedline as fl
from feedline.integrations.transformers import LoaderMixin


class ChatTrainer(LoaderMixin, Trainer):
    pass


def train(args):
    settings = TrainingArguments(
        args.folder,
        max_steps=args.steps,  # The number of packed rows is unknown until all have been read.
        learning_rate=args.lr,
        logging_steps=0.1,
        save_steps=0.25,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = fl.Shards(args.chats).tokenize(tokenizer, "messages")
    training, held_out = (
        fl.Pack(part, ["input_ids", "labels"], args.length, whole=True, truncate=True)
        for part in chats.split([0.95, 0.05])
    )
    options = {"global_batch_size": args.batch_size, "device": settings.device}
    trainer = ChatTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        settings,
        train_dataset=fl.Loader(training, shuffle=True, seed=0, repeat=True, **options),
        eval_dataset=fl.Loader(held_out, **options),
        processing_class=tokenizer,
    )
    trainer.train(get_last_checkpoint(args.folder))
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="where the checkpoints and the model are kept")
    parser.add_argument("--chats", required=True, help="a file, a folder, a pattern or a URL")
    parser.add_argument("--model", required=True, help="a name on the hub, or a folder")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=4, help="rows in a step, over all ranks")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, default=200)
    train(parser.parse_args())
