"""Time the training step against PyTorch on equal work: by default 224 px, batch 32, AdamW, no caching.

    python benchmarks/step.py [--peer-python PYTHON] [--models NAME ...]

Weights and images are random. BatchNorm uses running statistics in frozen layers, and batch statistics in
trainable ones. Both frameworks get the allocator settings of the flaxtune command.
"""

import argparse
import sys
import tempfile

from random_models import write_random_model
from workers import Worker, measure_median_throughputs


def print_rows(name, jax_worker, torch_worker, precision, args):
    """Print the table rows of one model and precision, and return their footnote."""
    (peak_flops,) = measure_median_throughputs([(jax_worker, "matmul")], 0.3)
    for trainable in args.trains:
        requests = [(jax_worker, trainable), (torch_worker, trainable)]
        throughput, peer_throughput = measure_median_throughputs(requests, args.seconds)
        cells = f"{throughput:.1f} | {peer_throughput:.1f} | {throughput / peer_throughput:.2f}"
        print(f"| {name} | {trainable} | {precision} | {cells} |", flush=True)
    note = f"{name}, {precision}, {jax_worker.description}: matmul peaks at {peak_flops / 1e9:.0f} GFLOP/s."
    if args.stock:
        stock_throughput = jax_worker.measure_throughput("stock", args.seconds)
        ratio = throughput / stock_throughput
        note += (
            f" A full step is {ratio:.2f}x as fast as stock Flax in f32 ({stock_throughput:.1f} images/s)."
        )
    return note


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers extra")
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"], help="timm names, or dinov2")
    parser.add_argument("--precisions", nargs="+", default=["f32", "bf16"], choices=["f32", "bf16"])
    parser.add_argument("--trains", nargs="+", default=["head", "top", "all"], choices=["head", "top", "all"])
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=2.5, help="duration of each measurement")
    parser.add_argument("--stock", action="store_true", help="also time a ResNet of stock Flax layers")
    args = parser.parse_args()
    notes = []
    print("| Model | Trainable | Precision | flaxtune, images/s | PyTorch | Ratio |")
    print("|---" * 6 + "|")
    for name in args.models:
        for precision in args.precisions:
            with tempfile.TemporaryDirectory() as directory:
                settings = write_random_model(name, args.size, directory), precision, args.size, args.batch
                with (
                    Worker(sys.executable, "step_jax.py", *settings) as jax_worker,
                    Worker(args.peer_python, "step_torch.py", *settings) as torch_worker,
                ):
                    notes.append(print_rows(name, jax_worker, torch_worker, precision, args))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
