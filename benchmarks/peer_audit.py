"""The peer of `audit`: `python peer_audit.py TABLE MODEL SIZE`.

It prints the row indices, most suspect first. Logistic regression on the backbone's features predicts each
row by five-fold cross-validation, and cleanlab ranks the rows.
"""

import csv
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

L2_PENALTY = 30  # On standardized features, as in flaxtune's linear head.


def embed_texts(texts, name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name).encode(texts, convert_to_tensor=True)


def embed_images(paths, name, size):
    import timm

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    model = model.to(memory_format=torch.channels_last)
    config = model.pretrained_cfg
    mean = 255 * torch.tensor(config["mean"]).view(3, 1, 1)
    std = 255 * torch.tensor(config["std"]).view(3, 1, 1)

    def decode_image(path):
        with Image.open(path) as image:
            image.draft("RGB", (2 * size, 2 * size))
            return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = torch.from_numpy(np.stack(list(pool.map(decode_image, paths)))).permute(0, 3, 1, 2)
    return torch.cat([model((batch - mean) / std) for batch in images.split(32)])


def main(table, name, size):
    with open(table, encoding="utf-8") as stream:
        inputs, label_names, _ = zip(*list(csv.reader(stream))[1:], strict=True)
    labels = np.unique(label_names, return_inverse=True)[1]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
        features = (
            embed_texts(list(inputs), name) if size == "text" else embed_images(inputs, name, int(size))
        )
    features = StandardScaler().fit_transform(features.float().numpy())
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    model = LogisticRegression(C=1 / L2_PENALTY)
    probabilities = cross_val_predict(model, features, labels, cv=folds, method="predict_proba")
    print(json.dumps({"order": np.argsort(get_label_quality_scores(labels, probabilities)).tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
