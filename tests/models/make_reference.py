"""Write reference.json: a sample of the outputs of timm, transformers and sentence-transformers.

The parity tests compare with this file, so that they need not run PyTorch. From the repository root:

    python -m tests.models.make_reference
"""

import json
from pathlib import Path

from tests.helpers.tiny_models import make_test_images

REFERENCE_PATH = Path(__file__).with_name("reference.json")
SAMPLED_OUTPUT_COUNT = 24
# (hub name, image size)
IMAGE_CASES = [
    ("timm/resnet18.tv_in1k", 224),
    ("timm/resnet18.a1_in1k", 224),
    ("timm/resnet50.tv_in1k", 100),
    ("timm/resnet50.a1_in1k", 100),
    ("microsoft/resnet-50", 100),
    ("google/vit-base-patch16-224", 224),
    ("google/vit-base-patch16-224", 96),
    ("facebook/dinov2-small", 224),
    ("facebook/dinov2-small", 64),  # not a multiple of the patch size
    ("timm/resnet50d.ra2_in1k", 100),  # feature maps of odd size
    ("timm/convnext_tiny.fb_in22k_ft_in1k", 96),
    ("timm/efficientnet_b0.ra_in1k", 100),
    ("timm/mobilenetv3_large_100.ra_in1k", 100),
    ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 96),
    ("timm/vit_small_patch14_reg4_dinov2.lvd142m", 56),
    ("facebook/dinov2-with-registers-small", 56),
]
TEXT_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
]
TEXTS = ["Where is my card?", "Le café coûte 3,50 € aujourd'hui, and I was charged TWICE for it on Monday."]


def sample_outputs(outputs):
    """Return `SAMPLED_OUTPUT_COUNT` evenly spaced columns of `outputs`."""
    return outputs[:, :: outputs.shape[1] // SAMPLED_OUTPUT_COUNT][:, :SAMPLED_OUTPUT_COUNT]


def compute_image_outputs(name, size):
    """Return the logits, or the class token if the model has no head."""
    import timm
    import torch
    import transformers

    x = torch.from_numpy(make_test_images(size)).permute(0, 3, 1, 2)
    with torch.no_grad():
        if name.startswith("timm/"):
            options = {"img_size": size} if "vit" in name else {}
            return timm.create_model(f"hf-hub:{name}", pretrained=True, **options).eval()(x).numpy()
        if "dinov2" in name:
            return transformers.AutoModel.from_pretrained(name).eval()(x).pooler_output.numpy()
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        options = {"interpolate_pos_encoding": True} if "vit" in name else {}
        return model(x, **options).logits.numpy()


def compute_text_embeddings(name):
    """Return the sentence embeddings. For a bare encoder, sentence-transformers uses mean pooling."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name).encode(TEXTS)


def main():
    outputs_by_case = {f"{name} {size}": compute_image_outputs(name, size) for name, size in IMAGE_CASES}
    outputs_by_case |= {name: compute_text_embeddings(name) for name in TEXT_MODELS}
    lines = []
    for case, outputs in outputs_by_case.items():
        values = sample_outputs(outputs).astype(float).round(5).tolist()
        lines.append(f"{json.dumps(case)}: {json.dumps(values)}")
    REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
