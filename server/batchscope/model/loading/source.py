"""Finds a model by built-in name, local directory or Hugging Face id. Imports no torch."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from batchscope.model.loading.hub import FileRequirements, NotCachedError, fetch_snapshot
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, HfConfig, parse_model_config
from batchscope.model_config.quantization_config import (
    QuantizationConfig,
    parse_quantization_config,
    reject_quantization,
)
from batchscope.utils.errors import SetupError

WEIGHTS_FILE_NAME = "model.safetensors"
WEIGHTS_INDEX_FILE_NAME = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE_NAME = "adapter_config.json"
ADAPTER_WEIGHTS_FILE_NAME = "adapter_model.safetensors"


class ModelSource(msgspec.Struct, frozen=True):
    """A model's configuration, and the location of its files."""

    name: str
    model_config: ModelConfig
    directory: str | None = None  # None for a built-in model, whose weights are random
    eos_token_ids: tuple[int, ...] = ()
    quantization: QuantizationConfig | None = None

    @property
    def display_name(self) -> str:
        return self.name if self.directory else f"{self.name} (random weights)"


def find_model_config(model: str) -> ModelConfig:
    """The configuration of `model` for the cost model, even if the decoder cannot run it.

    `model` may also be the path of a config.json. No other file is downloaded."""
    hf_config = _get_built_in_config(model)
    if not hf_config:
        hf_config = read_json(_find_config_file(model))
    return parse_model_config(hf_config, require_loadable=False)


def find_model(model: str, revision: str | None = None, download: bool = True) -> ModelSource:
    """Resolves `model`: a built-in model's name, a directory or a Hugging Face id.

    Raises NotCachedError if a download is needed and `download` is false."""
    if revision and (model.lower() in BUILT_IN_CONFIGS or Path(model).expanduser().exists()):
        raise SetupError(f"{model} is not a Hugging Face id. Drop --revision.")
    if hf_config := _get_built_in_config(model):
        return ModelSource(name=model.lower(), model_config=parse_model_config(hf_config))
    try:
        directory = _find_directory(model, MODEL_REQUIREMENTS, revision, download=False)
    except NotCachedError:
        if not download:
            raise
        # Reject an unsupported model before downloading its weights.
        parse_model_config(read_json(_find_config_file(model, revision)))
        directory = _find_directory(model, MODEL_REQUIREMENTS, revision)
    hf_config = read_json(directory / "config.json")
    model_config = parse_model_config(hf_config)
    eos_token_ids = sorted(
        token_id
        for token_id in _read_eos_token_ids(directory, hf_config)
        if 0 <= token_id < model_config.vocab_size
    )
    return ModelSource(
        name=model,
        model_config=model_config,
        directory=str(directory),
        eos_token_ids=tuple(eos_token_ids),
        quantization=parse_quantization_config(hf_config),
    )


def find_adapter(name: str, download: bool = True) -> Path:
    """The directory of the LoRA adapter `name`, which is a path or a Hugging Face id."""
    return _find_directory(name, ADAPTER_REQUIREMENTS, download=download)


def has_tokenizer(directory: Path) -> bool:
    file_sets = (["tokenizer.json"], ["vocab.json", "merges.txt"], ["tokenizer.model"])
    return any(_has_files(directory, file_names) for file_names in file_sets)


def _get_built_in_config(model: str) -> HfConfig | None:
    """The config of the built-in model named `model`, if any. A local checkpoint of the same name
    takes precedence: a clone of Qwen/Qwen3-32B is a directory with a built-in model's name."""
    hf_config = BUILT_IN_CONFIGS.get(model.lower())
    if hf_config and Path(model, "config.json").exists():
        return None
    return hf_config


def _read_eos_token_ids(directory: Path, hf_config: HfConfig) -> set[int]:
    """The union of `eos_token_id` in config.json, its text_config and generation_config.json."""
    config_path = directory / "config.json"
    generation_path = directory / "generation_config.json"
    generation_config = read_json(generation_path) if generation_path.exists() else {}
    eos_token_ids: set[int] = set()
    for path, section in (
        (config_path, hf_config),
        (config_path, hf_config.get("text_config")),
        (generation_path, generation_config),
    ):
        if not isinstance(section, dict):
            continue
        value = section.get("eos_token_id")
        token_ids = [value] if isinstance(value, int) else value
        if not token_ids:
            continue
        try:
            eos_token_ids |= msgspec.convert(token_ids, set[int])
        except msgspec.ValidationError:
            raise SetupError(
                f"{path} sets eos_token_id to {value!r}. Give a token id, or a list of them."
            ) from None
    return eos_token_ids


def _has_files(directory: Path, file_names: Iterable[str]) -> bool:
    return all((directory / file_name).is_file() for file_name in file_names)


def _is_servable(directory: Path) -> bool:
    """Whether `directory` has a config, a tokenizer and every weight file."""
    weight_file_names = [WEIGHTS_FILE_NAME]
    index_path = directory / WEIGHTS_INDEX_FILE_NAME
    if not _has_files(directory, weight_file_names) and index_path.is_file():
        weight_file_names = list(read_weight_map(index_path).values())
    return _has_files(directory, {"config.json", *weight_file_names}) and has_tokenizer(directory)


def _reject_gguf(file_names: list[str]) -> None:
    """Raises SetupError if the only weights among `file_names` are GGUF files."""
    suffixes = {Path(file_name).suffix.lower() for file_name in file_names}
    if ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}:
        reject_quantization("in llama.cpp's format GGUF")


def _require_files(*file_names: str) -> FileRequirements:
    return FileRequirements(
        download_patterns=file_names,
        required_names=file_names,
        is_complete=lambda directory: _has_files(directory, file_names),
    )


CONFIG_REQUIREMENTS = _require_files("config.json")._replace(validate_names=_reject_gguf)
ADAPTER_REQUIREMENTS = _require_files(ADAPTER_CONFIG_FILE_NAME, ADAPTER_WEIGHTS_FILE_NAME)
MODEL_REQUIREMENTS = FileRequirements(
    download_patterns=["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"],
    required_names=[
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ],
    is_complete=_is_servable,
    validate_names=_reject_gguf,
)


def _find_directory(
    name: str, requirements: FileRequirements, revision: str | None = None, download: bool = True
) -> Path:
    """The local directory `name`, or else the cached snapshot of the Hugging Face id `name`."""
    path = Path(name).expanduser()
    if path.is_dir():
        requirements.validate_names([entry.name for entry in path.glob("*")])
        return path
    # llama.cpp also accepts a file, or owner/name-GGUF:Q4_K_M. Validate both as a file name.
    requirements.validate_names([re.sub(r"(?i)gguf:\w+$", ".gguf", name)])
    if path.is_file():
        raise SetupError(f"{name} is a file. Give the directory that holds it.")
    is_repo_id = name.count("/") == 1 and not name.startswith((".", "/", "~"))
    if not is_repo_id:
        if requirements is ADAPTER_REQUIREMENTS:
            raise SetupError(f"Unknown adapter {name!r}. Give a directory or a Hugging Face id.")
        raise SetupError(
            f"Unknown model {name!r}. Give a directory, a Hugging Face id (owner/name), "
            f"or a built-in model: {', '.join(BUILT_IN_CONFIGS)}."
        )
    return fetch_snapshot(name, requirements, revision, download)


def _find_config_file(model: str, revision: str | None = None) -> Path:
    path = Path(model).expanduser()
    if not path.is_file():
        return _find_directory(model, CONFIG_REQUIREMENTS, revision) / "config.json"
    _reject_gguf([path.name])
    return path


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises SetupError if it is unreadable or malformed."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Restore that file.") from None


def read_weight_map(index_path: Path) -> dict[str, str]:
    """Maps each tensor name of a sharded checkpoint to the name of the file that holds it."""
    try:
        return msgspec.convert(read_json(index_path).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise SetupError(f"{index_path} has no valid weight_map. Download it again.") from None
