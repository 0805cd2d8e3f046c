"""The PyTorch peers, each run as a whole process: `python peer.py KIND SPLITS_CSV MODEL SIZE SEED ...`.

tuned    full fine-tuning with every optimization that speeds up PyTorch on a CPU
recipe   flaxtune's default schedule, in PyTorch
fastai   `fine_tune(4)` with fastai's defaults

With the size "text", the tuned peer is a text encoder whose batches are bucketed by length.

The last line of output is JSON with the score after each epoch and on the test split: accuracy for
classification, mean average precision for multi-label classification, and R squared for regression.
"""

import argparse
import copy
import csv
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
for argument in ("kind", "splits", "model", "size", "seed"):
    parser.add_argument(argument)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--lr", type=float, default=1e-3, help="the tuned peer's learning rate")
parser.add_argument("--task", default="classification")
parser.add_argument("--target", help="comma-separated target columns, for multilabel and regression")
parser.add_argument("--epochs", type=int, default=4, help="the tuned peer's epoch count")
parser.add_argument("--crop", type=float, default=0.5, help="the minimum area fraction of a random crop")
ARGS = parser.parse_args()
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()
SPLITS = "train", "val", "test"


class Example(NamedTuple):
    input: str | Path
    target: Any
    split: str


def read_splits(path):
    """Return the examples in flaxtune's splits.csv, and the model's output count."""
    with open(path, encoding="utf-8") as stream:
        rows = [row for row in csv.DictReader(stream) if not row["left_out"]]
    if ARGS.task == "classification":
        output_names = sorted({row["label"] for row in rows})
        targets = [output_names.index(row["label"]) for row in rows]
    else:
        output_names = ARGS.target.split(",")
        values = np.array([[row[name] for name in output_names] for row in rows], float)
        train_values = values[[row["split"] == "train" for row in rows]]
        standardized = (values - train_values.mean(0)) / train_values.std(0)
        targets = (standardized if ARGS.task == "regression" else values).tolist()
    inputs = [row.get("text") or Path(row["image_root"], row["image"]) for row in rows]
    return list(map(Example, inputs, targets, [row["split"] for row in rows])), len(output_names)


def decode_split(examples, split, size, config):
    """Return the uint8 images and the targets of one split."""
    examples = [example for example in examples if example.split == split]
    height, width = size
    images = np.empty((len(examples), height, width, 3), np.uint8)
    resampling = Image.Resampling[config["interpolation"].upper()]

    def decode_image(index):
        with Image.open(examples[index].input) as image:
            image.draft("RGB", (2 * width, 2 * height))
            images[index] = image.convert("RGB").resize((width, height), resampling)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(decode_image, range(len(examples))))
    targets = torch.tensor([example.target for example in examples])
    return torch.from_numpy(images).permute(0, 3, 1, 2), targets


def crop_and_flip(x):
    scale = torch.empty(len(x)).uniform_(ARGS.crop, 1).sqrt()
    theta = torch.zeros(len(x), 2, 3)
    theta[:, 0, 0] = scale * (torch.randint(2, scale.shape) * 2 - 1)
    theta[:, 1, 1] = scale
    theta[:, :, 2] = (torch.rand(len(x), 2) * 2 - 1) * (1 - scale[:, None])
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def autocast():
    return torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16)


@torch.no_grad()
def compute_outputs(model, inputs, preprocess=lambda x: x):
    model.eval()
    with autocast():
        return torch.cat([model(preprocess(x)) for x in inputs.split(32)])


def compute_score(outputs, targets):
    outputs = outputs.float()
    if ARGS.task == "regression":
        return (1 - (outputs - targets).square().mean(0) / targets.var(0, correction=0)).mean().item()
    if ARGS.task == "multilabel":
        ranked = targets.gather(0, outputs.argsort(0, descending=True))
        precisions = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)[:, None]
        return ((precisions * ranked).sum(0) / ranked.sum(0)).mean().item()
    return (outputs.argmax(1) == targets).float().mean().item()


def compute_loss(outputs, targets):
    if ARGS.task == "classification":
        return F.cross_entropy(outputs, targets, label_smoothing=0.1)
    if ARGS.task == "regression":
        return F.mse_loss(outputs, targets)
    return F.binary_cross_entropy_with_logits(outputs, targets)


def fit_model(model, groups, get_batch, targets, epochs, validate, batch_size=ARGS.batch, order_batches=None):
    """Train with AdamW, warm-up and linear decay, and restore the best epoch. Return (time, score) pairs."""
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    step_count = epochs * math.ceil(len(targets) / batch_size)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (0.15 * step_count), (step_count - step) / (0.85 * step_count), 1),
    )
    curve = []
    best_state = None
    for _ in range(epochs):
        model.train()
        for indices in order_batches() if order_batches else torch.randperm(len(targets)).split(batch_size):
            if len(indices) == 1:  # BatchNorm needs two examples.
                continue
            with autocast():
                loss = compute_loss(model(get_batch(indices)), targets[indices])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        curve.append((time.time(), validate()))
        if curve[-1][1] == max(score for _, score in curve):
            best_state = copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return curve


def fine_tune_all_layers(model, data, preprocess):
    images, targets = data["train"]
    val_images, val_targets = data["val"]
    return fit_model(
        model,
        [{"params": model.parameters(), "lr": ARGS.lr}],
        lambda indices: preprocess(images[indices], crop_and_flip),
        targets,
        ARGS.epochs,
        lambda: compute_score(compute_outputs(model, val_images, preprocess), val_targets),
    )


def fit_linear_head(head, features, labels):
    """Fit a strongly regularized softmax head with L-BFGS, on standardized features."""
    mean = features.mean(0)
    scale = features.std(0).clamp(min=features.std(0).mean().item())
    features = (features - mean) / scale
    kernel = torch.zeros_like(head.weight, requires_grad=True)
    bias = torch.zeros_like(head.bias, requires_grad=True)
    solver = torch.optim.LBFGS(
        [kernel, bias], max_iter=60, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def compute_objective():
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(features, kernel, bias), labels, label_smoothing=0.1)
        objective = loss + kernel.square().sum() / 4
        objective.backward()
        return objective

    solver.step(compute_objective)
    head.load_state_dict({"weight": kernel / scale, "bias": bias - (kernel / scale) @ mean})


def fine_tune_top_layers(model, data, preprocess):
    """Fit the head, then train layer3 and up for two epochs on cached features, as flaxtune does."""
    images, labels = data["train"]
    val_images, val_labels = data["val"]
    frozen = torch.nn.Sequential(
        model.conv1, model.bn1, model.act1, model.maxpool, model.layer1, model.layer2
    )
    top = torch.nn.Sequential(model.layer3, model.layer4, model.global_pool, model.fc)
    is_flipped = torch.rand(len(images)) < 0.5
    images[is_flipped] = images[is_flipped].flip(3)
    features = compute_outputs(frozen, images, preprocess)
    val_features = compute_outputs(frozen, val_images, preprocess)
    fit_linear_head(model.fc, compute_outputs(top[:-1], features).float(), labels)
    groups = []
    for parameter in top.parameters():
        learning_rate = 0.035 * max(parameter.square().mean().sqrt().item(), 0.01)
        decay = {} if parameter.ndim > 1 else {"weight_decay": 0}
        groups.append({"params": [parameter], "lr": learning_rate, "betas": (0.7, 0.95)} | decay)
    return fit_model(
        top,
        groups,
        lambda indices: features[indices],
        labels,
        2,
        lambda: compute_score(compute_outputs(top, val_features), val_labels),
        64 if images.shape[-1] <= 96 else ARGS.batch,
    )


class TextClassifier(torch.nn.Module):
    def __init__(self, name, class_count):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, class_count)

    def forward(self, batch):
        mask = batch["attention_mask"][:, :, None]
        return self.head((self.encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))


def train_with_transformers(examples, class_count, name):
    from transformers import AutoTokenizer

    model = TextClassifier(name, class_count)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [example.input for example in examples]
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    lengths = tokens["attention_mask"].sum(1)
    labels = torch.tensor([example.target for example in examples])
    train_indices, val_indices, test_indices = (
        torch.tensor([index for index, example in enumerate(examples) if example.split == split])
        for split in SPLITS
    )

    def get_batch(indices):
        return {
            key: tokens[key][indices, : lengths[indices].max()] for key in ("input_ids", "attention_mask")
        }

    def order_batches():
        """Return shuffled batches of positions in the training split, each with texts of similar length."""
        batches = (lengths[train_indices] + torch.rand(len(train_indices))).argsort().split(ARGS.batch)
        return [batches[index] for index in torch.randperm(len(batches))]

    def score_examples(indices):
        indices = indices[lengths[indices].argsort()]
        return compute_score(compute_outputs(model, indices, get_batch), labels[indices])

    groups = [
        {"params": model.encoder.parameters(), "lr": ARGS.lr},
        {"params": model.head.parameters(), "lr": 30 * ARGS.lr},  # The head is randomly initialized.
    ]
    curve = fit_model(
        model,
        groups,
        lambda positions: get_batch(train_indices[positions]),
        labels[train_indices],
        ARGS.epochs,
        lambda: score_examples(val_indices),
        order_batches=order_batches,
    )
    return curve, score_examples(test_indices)


def train_with_timm(fine_tune, examples, output_count, name, size):
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=output_count)
    model = model.to(memory_format=torch.channels_last)
    config = model.pretrained_cfg
    mean = 255 * torch.tensor(config["mean"]).view(3, 1, 1)
    std = 255 * torch.tensor(config["std"]).view(3, 1, 1)

    def preprocess(x, augment=lambda x: x):
        return augment(x.float()).sub_(mean).div_(std).contiguous(memory_format=torch.channels_last)

    data = {split: decode_split(examples, split, size, config) for split in SPLITS}
    curve = fine_tune(model, data, preprocess)
    test_images, test_targets = data["test"]
    return curve, compute_score(compute_outputs(model, test_images, preprocess), test_targets)


def train_with_fastai(examples, name, size):
    from fastai.vision import all as fv

    rows = [example._asdict() for example in examples]  # fastai would apply its getters to each tuple field.
    loaders = fv.DataBlock(
        blocks=(fv.ImageBlock, fv.CategoryBlock),
        get_x=lambda row: row["input"],
        get_y=lambda row: row["target"],
        splitter=fv.FuncSplitter(lambda row: row["split"] == "val"),
        item_tfms=fv.Resize(size, method="squish"),
        batch_tfms=fv.aug_transforms(),
    ).dataloaders([row for row in rows if row["split"] != "test"])
    learner = fv.vision_learner(loaders, name, metrics=fv.accuracy)
    curve = []
    record_epoch = fv.Callback(
        after_epoch=lambda _: curve.append((time.time(), learner.recorder.metrics[0].value.item()))
    )
    with learner.no_bar():
        learner.fine_tune(4, cbs=[record_epoch])
        test_loader = loaders.test_dl([row for row in rows if row["split"] == "test"], with_labels=True)
        return curve, compute_score(*learner.get_preds(dl=test_loader))


def parse_image_size(size):
    height, _, width = size.partition("x")
    return int(height), int(width or height)


def main(kind, splits_path, name, size, seed):
    torch.manual_seed(int(seed))
    examples, output_count = read_splits(splits_path)
    name = f"local-dir:{name}" if size != "text" and Path(name).is_dir() else name.removeprefix("timm/")
    if size == "text":
        curve, test_score = train_with_transformers(examples, output_count, name)
    elif kind == "fastai":
        curve, test_score = train_with_fastai(examples, name, parse_image_size(size))
    else:
        fine_tune = {"tuned": fine_tune_all_layers, "recipe": fine_tune_top_layers}[kind]
        curve, test_score = train_with_timm(fine_tune, examples, output_count, name, parse_image_size(size))
    print(json.dumps({"curve": curve, "test": test_score}))


if __name__ == "__main__":
    main(ARGS.kind, ARGS.splits, ARGS.model, ARGS.size, ARGS.seed)
