"""The timm peer of the predict benchmarks: `python predict_timm.py EXPORT [--serve] IMAGE...`.

The model runs in float32, and the images are decoded in threads.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import timm
import torch
from PIL import Image
from workers import serve_workloads


def load_model():
    return timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True)


model = load_model().eval().to(memory_format=torch.channels_last)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pool = ThreadPoolExecutor(torch.get_num_threads())


def load_image(path):
    return transform(Image.open(path).convert("RGB"))


@torch.inference_mode()
def predict_images(paths):
    for start in range(0, len(paths), 32):
        batch_paths = paths[start : start + 32]
        batch = torch.stack(list(pool.map(load_image, batch_paths)))
        best = model(batch.contiguous(memory_format=torch.channels_last)).softmax(1).max(1)
        yield from zip(batch_paths, best.indices.tolist(), best.values.tolist(), strict=True)


if sys.argv[2] == "--serve":
    paths = sys.argv[3:]
    workloads = {
        str(count): lambda count=count: bool(list(predict_images(paths[:count])))
        for count in range(1, len(paths) + 1)
    }
    serve_workloads(None, workloads | {"load": lambda: load_model() is not None})
else:
    for row in predict_images(sys.argv[2:]):
        print(*row, sep=",")
