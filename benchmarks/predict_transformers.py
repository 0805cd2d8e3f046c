"""The transformers peer of the predict benchmarks: `python predict_transformers.py MODEL TEXTS [--serve]`.

TEXTS is a table with a `text` column. The encoder runs in float32, without a head, on length-sorted batches.
"""

import csv
import sys

import torch
from transformers import AutoModel, AutoTokenizer, logging
from workers import serve_workloads

logging.set_verbosity_error()
logging.disable_progress_bar()
model = AutoModel.from_pretrained(sys.argv[1]).eval()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
with open(sys.argv[2], encoding="utf-8") as stream:
    all_texts = [row["text"] for row in csv.DictReader(stream)]


@torch.inference_mode()
def predict_texts(texts):
    texts = sorted(texts, key=len)
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
        mask = batch["attention_mask"][:, :, None]
        yield from ((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).argmax(1).tolist()


if "--serve" in sys.argv:
    workloads = {
        str(count): lambda count=count: bool(list(predict_texts(all_texts[:count])))
        for count in range(1, len(all_texts) + 1)
    }
    serve_workloads(None, workloads | {"load": lambda: AutoModel.from_pretrained(sys.argv[1]) is not None})
else:
    print(*predict_texts(all_texts), sep="\n")
