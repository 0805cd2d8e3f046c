"""The PyTorch worker of step.py: timm, channels_last, autocast, fused AdamW, and torch.compile on a GPU."""

import functools
import sys

import timm
import torch
from workers import serve_workloads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES_PER_EPOCH = 40
HEAD_PREFIXES = ("fc", "head", "classifier")
# The backbone layers that flaxtune's default schedule trains.
TOP_LAYER_PREFIXES = {
    "ResNet": ("layer3", "layer4"),
    "VisionTransformer": ("blocks.8", "blocks.9", "blocks.10", "blocks.11", "norm"),
    "ConvNeXt": ("stages.3",),
    "EfficientNet": ("blocks.5", "blocks.6", "conv_head", "bn2"),
    "MobileNetV3": ("blocks.4", "blocks.5", "blocks.6", "conv_head"),
}
torch.backends.cudnn.benchmark = True


def make_train_step(model_directory, trainable, precision):
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    top_prefixes = TOP_LAYER_PREFIXES[type(model).__name__] + HEAD_PREFIXES
    prefixes = {"head": HEAD_PREFIXES, "top": top_prefixes, "all": ("",)}[trainable]
    for name, module in model.named_modules():
        module.train(name.startswith(prefixes)).requires_grad_(name.startswith(prefixes))
    forward = torch.compile(model) if DEVICE == "cuda" else model
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def train_step(images):
        x = images.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2) / 255
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
            labels = torch.arange(len(x), device=DEVICE) % model.num_classes
            loss = torch.nn.functional.cross_entropy(forward(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train_step


def main(model_directory, precision, image_size, batch_size):
    shape = BATCHES_PER_EPOCH, batch_size, image_size, image_size, 3
    batches = torch.randint(256, shape, dtype=torch.uint8, pin_memory=DEVICE == "cuda")

    @functools.lru_cache(1)
    def get_train_step(trainable):
        return make_train_step(model_directory, trainable, precision)

    def run_steps(trainable, step_count=BATCHES_PER_EPOCH if DEVICE == "cuda" else 1):
        for index in range(step_count):
            loss = get_train_step(trainable)(batches[index % len(batches)])
        loss.item()  # Wait for the device.
        return step_count * batch_size

    def run_schedule():
        """Run the tuned peer's four epochs, without its augmentation, validation or checkpoints."""
        run_steps("all", 4 * BATCHES_PER_EPOCH)
        return 1

    workloads = {name: functools.partial(run_steps, name) for name in ("head", "top", "all")}
    serve_workloads(f"PyTorch {torch.__version__}", workloads | {"schedule": run_schedule})


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
