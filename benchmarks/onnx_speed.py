"""Time flaxtune's ONNX export against torch.onnx's: `python onnx_speed.py ONNX_DIRECTORY TIMM_DIRECTORY`.

Both directories are exports of the same classification run. The script does not need JAX.
"""

import functools
import json
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch


def main(onnx_directory, timm_directory):
    resize = json.loads(Path(onnx_directory, "config.json").read_text())["resize"]
    model = timm.create_model(f"local-dir:{timm_directory}", pretrained=True).eval()
    mean = 255 * np.float32(model.pretrained_cfg["mean"])
    std = 255 * np.float32(model.pretrained_cfg["std"])
    options = onnxruntime.SessionOptions()
    # Otherwise one session's busy-waiting threads slow down the other session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for batch_size in (1, 32):
        shape = batch_size, resize["height"], resize["width"], 3
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        x = np.ascontiguousarray(((images - mean) / std).transpose(0, 3, 1, 2))
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.onnx")
            torch.onnx.export(model, (torch.from_numpy(x),), path, input_names=["x"], verbose=False)
            peer_session = onnxruntime.InferenceSession(path, options)
        session = onnxruntime.InferenceSession(Path(onnx_directory, "model.onnx"), options)
        run_model = functools.partial(session.run, None, {"images": images})
        run_peer = functools.partial(peer_session.run, None, {"x": x})
        error = np.abs(run_model()[0] - torch.from_numpy(run_peer()[0]).softmax(1).numpy()).max()
        rounds = [[timeit.timeit(call, number=1) for call in (run_model, run_peer)] for _ in range(60)]
        median, peer_median = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"batch {batch_size}: {median:.1f} ms, torch.onnx {peer_median:.1f} ms; max error {error:.0e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
