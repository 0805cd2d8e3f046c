"""Time image loading, on files that this script writes to a temporary directory.

python benchmarks/data.py scan     time against the number of files
python benchmarks/data.py photos   12-megapixel JPEGs against torchvision (needs the peers extra)
python benchmarks/data.py memory   peak memory with more images than the memory budget holds
python benchmarks/data.py small    rendering the `parts` data set, and augmentation
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from flaxtune.data.batch_order import get_epoch_order
from flaxtune.data.dataset import load
from flaxtune.data.parts import KINDS, draw_part
from flaxtune.data.row_cache import Allowance
from flaxtune.data.settings import Augment, Budget, Preprocess, Splitting
from flaxtune.data.sources import open_source
from flaxtune.system.concurrency import THREAD_COUNT


def measure_median_seconds(function, repeat_count=1):
    return statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat_count))


def load_images(data, preprocess, budget=None):
    return load(open_source(data), preprocess, Splitting(), Allowance(budget or Budget()))


def write_thumbnails(root, indices, class_count=1000):
    rng = np.random.default_rng(indices.start)
    for index in indices:
        directory = root / str(index % class_count)
        directory.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(directory / f"{index}.jpg")


def benchmark_scan(root):
    for start, stop in ((0, 10_000), (10_000, 30_000), (30_000, 100_000)):
        write_thumbnails(root, range(start, stop))
        seconds = measure_median_seconds(partial(load_images, root, Preprocess(32)))
        print(f"{stop:,} files in 1,000 classes: {seconds:.1f} s, {seconds / stop * 1e6:.0f} us per file")


def benchmark_photos(root, image_count=24):
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    rng = np.random.default_rng(0)
    for index, kind in enumerate(list(KINDS)[:image_count]):
        image = Image.fromarray(draw_part(kind, 0)).resize((4000, 3000), Image.Resampling.BILINEAR)
        # Sensor noise gives the file a phone photo's size, and therefore its entropy decoding cost.
        noisy = np.asarray(image).clip(0, 240) + rng.integers(0, 15, (3000, 4000, 1), np.uint8)
        directory = root / str(index % 2)
        directory.mkdir(exist_ok=True)
        Image.fromarray(noisy).save(directory / f"{index}.jpg", quality=90)
    transform = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    )
    loader = DataLoader(
        datasets.ImageFolder(root, transform), num_workers=THREAD_COUNT, persistent_workers=True
    )
    list(loader)  # Worker startup is not timed.
    peer_seconds = measure_median_seconds(lambda: list(loader), 3)
    seconds = measure_median_seconds(
        partial(load_images, root, Preprocess(224, "bilinear", "center", 0.875)), 3
    )
    megabytes = statistics.mean(path.stat().st_size for path in root.glob("*/*")) / 1e6
    print(f"{image_count} JPEGs of 4000 x 3000 and {megabytes:.1f} MB, {THREAD_COUNT} threads or workers")
    throughputs = f"flaxtune {image_count / seconds:.1f}, torchvision {image_count / peer_seconds:.1f}"
    print(f"images per second: {throughputs}; ratio {peer_seconds / seconds:.1f}")


def benchmark_memory(root, image_count=30_000):
    write_thumbnails(root, range(image_count))
    start = time.perf_counter()
    data = load_images(root, Preprocess(128), Budget(memory_gb=0.5))
    load_seconds = time.perf_counter() - start
    start = time.perf_counter()
    for indices in get_epoch_order(image_count, 32, 0, 0):
        data.images(indices)
    epoch_seconds = time.perf_counter() - start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux reports KiB.
    print(f"{image_count:,} images at 128 px ({image_count * 128 * 128 * 3 / 1e9:.2f} GB), budget 0.5 GB")
    print(
        f"load {load_seconds:.1f} s, one shuffled epoch {epoch_seconds:.1f} s, peak {peak_gigabytes:.2f} GB"
    )


def benchmark_augmentation(_):
    import jax  # Imported here, so that it does not count towards the other benchmarks' peak memory.

    from flaxtune.data.augment import apply, draw

    def run_to_completion(function, *args):
        function(*args).block_until_ready()

    seconds = measure_median_seconds(partial(load_images, "parts", Preprocess(128)))
    print(f"parts, 2,000 images at 128 px: {seconds:.1f} s")
    images = jax.device_put(np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8))
    augmentations = {
        "flips": Augment(flip=True),
        "flips and crops": Augment(flip=True, crop=0.5),
        "all": Augment(flip=True, flip_vertical=True, crop=0.5, turns=True, colour=0.2),
    }
    for name, augment in augmentations.items():
        call = partial(
            run_to_completion, jax.jit(partial(apply, augment)), images, draw(augment, 0, range(32), 0)
        )
        first_seconds = measure_median_seconds(call)
        seconds = measure_median_seconds(call, 9)
        print(f"{name}, 32 images at 224 px: {seconds * 1e3:.1f} ms, first call {first_seconds:.2f} s")


def main():
    benchmarks = {
        "scan": benchmark_scan,
        "photos": benchmark_photos,
        "memory": benchmark_memory,
        "small": benchmark_augmentation,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, Pillow {Image.__version__}")
    with tempfile.TemporaryDirectory() as root:
        benchmarks[args.benchmark](Path(root))


if __name__ == "__main__":
    main()
