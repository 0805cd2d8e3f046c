"""The sentence-transformers export: a directory that it loads, and whose encoder transformers loads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from flaxtune.errors import InputError
from flaxtune.export.files import serialize_json, serialize_safetensors, write_files
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.inputs.text import Texts
from flaxtune.inputs.tokenization import add_preprocessing, load_tokenizer
from flaxtune.models.families.base import Tensors
from flaxtune.models.families.text import TextFamily
from flaxtune.models.hub import CONFIG_FILE, WEIGHTS_FILE
from flaxtune.models.pooling import POOLING_FLAGS, ProjectionSpec
from flaxtune.models.sentence_modules import MODULES_FILE
from flaxtune.models.text_config import (
    PIPELINE_CONFIG_FILE,
    SENTENCE_CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
)
from flaxtune.models.weight_mapping import convert_to_torch_tensors, get_calibrated_weights

type ModuleFiles = tuple[str, dict[str, bytes]]  # a module's class name, and the files of its directory


def supports_model(trained_model: TrainedModel) -> bool:
    """Return whether transformers has the architecture of a run on a pretrained text model."""
    try:
        cast(TextFamily, trained_model.model_spec.architecture).to_transformers()
    except InputError:
        return False
    return True


def export_model(trained_model: TrainedModel, directory: Path, extra_config: dict[str, Any]) -> None:
    """Write a run on a pretrained text model."""
    model_spec = trained_model.model_spec
    write_sentence_transformer(
        trained_model.create_backbone(),
        cast(TextFamily, model_spec.architecture),
        cast(Texts, model_spec.inputs),
        directory,
        {"label_names": model_spec.task.outputs} | extra_config,
    )


def write_sentence_transformer(
    model: Any, architecture: TextFamily, texts: Texts, directory: Path, extra_config: dict[str, Any]
) -> None:
    """Write `model` as a pipeline whose last module is the head, so `encode` returns calibrated outputs.

    Args:
        model: an NNX model of `architecture`.
        architecture: the encoder, pooling and projections.
        texts: the tokenizer, prompt and token limit.
        directory: the output directory.
        extra_config: additional keys for config.json.
    """
    tensors = convert_to_torch_tensors(get_calibrated_weights(model), architecture, "transformers")
    encoder = {name: tensor for name, tensor in tensors.items() if not name.startswith(("pool.", "head."))}
    # `load_pretrained` uses `label_names` to distinguish the head from a Dense module of the embedding.
    label_config = {"label_names": list(map(str, range(len(tensors["head.bias"]))))}
    files = {
        CONFIG_FILE: serialize_json(architecture.to_transformers() | label_config | extra_config),
        WEIGHTS_FILE: serialize_safetensors(encoder),
        SENTENCE_CONFIG_FILE: serialize_json({"max_seq_length": texts.max_tokens}),
        **_serialize_tokenizer(texts, architecture.pad_token_id),
    }
    if texts.prompt:
        prompts = dict.fromkeys(("query", "document"), texts.prompt)  # for each `encode` method
        files[PIPELINE_CONFIG_FILE] = serialize_json({"prompts": prompts, "default_prompt_name": "query"})
    modules = []
    for index, (class_name, module_files) in enumerate(_serialize_modules(architecture, tensors)):
        path = f"{index}_{class_name}" if index else ""
        modules.append(
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.models.{class_name}",
            }
        )
        files |= {f"{path}/{name}": content for name, content in module_files.items()}
    write_files(directory, files | {MODULES_FILE: serialize_json(modules)})


def _serialize_tokenizer(texts: Texts, pad_token_id: int) -> dict[str, bytes]:
    tokenizer = load_tokenizer(texts.tokenizer, texts.max_tokens)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": texts.max_tokens,
        "pad_token": tokenizer.id_to_token(pad_token_id),
    }
    encoding = tokenizer.encode(texts.prompt)
    if texts.prompt and encoding.special_tokens_mask[-1:] == [1]:
        config["sep_token"] = encoding.tokens[-1]  # otherwise it is counted as part of the prompt
    tokenizer_json = add_preprocessing(texts.tokenizer, texts.prompt, prepend_prompt=False)
    return {TOKENIZER_FILE: tokenizer_json.encode(), TOKENIZER_CONFIG_FILE: serialize_json(config)}


def _serialize_modules(architecture: TextFamily, tensors: Tensors) -> Iterator[ModuleFiles]:
    """Yield the pipeline's modules in execution order."""
    yield "Transformer", {}
    yield _serialize_pooling(architecture)
    for index, spec in enumerate(architecture.projections):
        if spec.normalize_input:
            yield "Normalize", {}
        prefix = f"pool.projections.{index}."
        names = [name for name in tensors if name.startswith(prefix)]
        yield _serialize_dense(spec, {name.removeprefix(prefix): tensors[name] for name in names})
    if architecture.normalize:
        yield "Normalize", {}
    width = architecture.embedding_widths[-1]
    feature_count = architecture.feature_count
    if feature_count < width:  # the `truncate_dim` setting would apply to the head's outputs
        selection = {"linear.weight": np.eye(feature_count, width, dtype=np.float32)}
        yield _serialize_dense(ProjectionSpec(width, feature_count, bias=False), selection)
    head = {"linear.weight": tensors["head.weight"], "linear.bias": tensors["head.bias"]}
    yield _serialize_dense(ProjectionSpec(feature_count, len(tensors["head.bias"])), head)


def _serialize_pooling(architecture: TextFamily) -> ModuleFiles:
    """Use the older layout, which every release reads, unless the order of several modes matters."""
    config: dict[str, Any] = {"word_embedding_dimension": architecture.hidden_size}
    if isinstance(architecture.pooling, str):
        config |= {flag: mode == architecture.pooling for mode, flag in POOLING_FLAGS.items()}
    else:
        config["pooling_mode"] = architecture.pooling
    if architecture.prompt_length:
        config["include_prompt"] = False
    return "Pooling", {CONFIG_FILE: serialize_json(config)}


def _serialize_dense(spec: ProjectionSpec, tensors: Tensors) -> ModuleFiles:
    config = {
        "in_features": spec.in_features,
        "out_features": spec.out_features,
        "bias": spec.bias,
        "activation_function": f"torch.nn.{spec.activation}",
    }
    if spec.use_residual:
        config["use_residual"] = True
    return "Dense", {CONFIG_FILE: serialize_json(config), WEIGHTS_FILE: serialize_safetensors(tensors)}
