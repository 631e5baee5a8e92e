"""Fine-tune an image classifier on WebDataset tars, and resume in the middle of an epoch.

    python examples/image_tars.py run --tars train/ --classes 10 --model microsoft/resnet-50

A sample is an image and its class's number, such as `17.jpg` and `17.cls`. The same command
continues from the last checkpoint. No crop or flip depends on that, or on the number of workers.
"""

import argparse
import io
import random
from functools import partial
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import feedline as fl


def decode(row, processor, augment):
    """The generators are seeded for each row and epoch before this runs."""
    image = Image.open(io.BytesIO(row.get("jpg") or row["png"])).convert("RGB")
    if augment:
        left, top, right, bottom = (random.uniform(0, 0.2) * side for side in 2 * image.size)
        image = image.crop((left, top, image.width - right, image.height - bottom))
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
    pixels = processor(image, return_tensors="pt")["pixel_values"][0]
    return {"pixel_values": pixels, "labels": int(row["cls"])}


@torch.no_grad()
def accuracy(model, loader):
    hits = [model(**batch).logits.argmax(1) == batch["labels"] for batch in loader]
    return torch.cat(hits).float().mean().item()


def train(args):
    prepare = partial(decode, processor=AutoImageProcessor.from_pretrained(args.model))
    training, held_out = fl.Shards(args.tars).split([0.9, 0.1])
    training = training.map(partial(prepare, augment=True), cache=False)
    held_out = held_out.map(partial(prepare, augment=False), cache=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"num_workers": args.workers, "device": device}
    loader = fl.Loader(training, args.batch_size, shuffle=True, seed=0, repeat=True, **options)

    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        args.model, num_labels=args.classes, ignore_mismatched_sizes=True
    )
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), args.lr)
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    if (checkpoint := args.folder / "last.pt").exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            stateful[name].load_state_dict(state)

    for batch in loader:
        if (step := loader.current.step) >= args.stop_at:
            break
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.6f}")
        if step % 100 == 99 or step + 1 == args.stop_at:
            args.folder.mkdir(parents=True, exist_ok=True)
            unfinished = checkpoint.with_suffix(".unfinished")
            torch.save({name: part.state_dict() for name, part in stateful.items()}, unfinished)
            unfinished.replace(checkpoint)

    share = accuracy(model.eval(), fl.Loader(held_out, args.batch_size, **options))
    print(f"held-out accuracy {share:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--tars", required=True, help="a file, a folder, a pattern or a URL")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--model", required=True, help="a name on the hub, or a folder")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--stop-at", type=int, default=1000, help="stop after so many steps in all")
    train(parser.parse_args())
