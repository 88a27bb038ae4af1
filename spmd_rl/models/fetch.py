"""Finds a model's files on this machine, downloading them once where needed."""

import fnmatch
import hashlib
import logging
from functools import partial
from pathlib import Path

import fsspec
import huggingface_hub
from filelock import FileLock
from safetensors import safe_open

from spmd_rl.errors import UsageError
from spmd_rl.storage import cache_dir, is_url, local_path, publish, read_json

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")


def model_folder(path: str, with_weights: bool) -> Path:
    """The model's local folder. Without weights this is quick, so that config and data can be checked first."""
    local = local_path(path)
    if is_url(path) and not path.startswith("hf://"):
        folder = _from_url(path, with_weights)
    elif local.is_dir():
        folder = local.absolute()
    elif local.exists() or path.startswith(("/", ".", "~", "file://", "local://")):
        raise UsageError(f"{path} is not a folder")
    else:
        folder = _from_hub(path, with_weights)
    if not (folder / "config.json").exists():
        hint = ". Turn a checkpoint into one with `spmd_rl export`" if (folder / ".metadata").exists() else ""
        raise UsageError(f"{path} has no config.json, so it is no Hugging Face model{hint}")
    if with_weights and not _has_weights(folder):
        wanted = [file.name for file in weight_files(folder) if not file.exists()] or _WEIGHT_NAMES[:1]
        raise UsageError(f"{path} lacks its weights: {', '.join(wanted)}")
    return folder


def lasting_path(path: str) -> str:
    """The model's path in a form that holds in any working directory."""
    folder = local_path(path)
    return str(folder.resolve()) if folder.is_dir() else path


def weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_NAMES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return _shards(index)
    return []


def _shards(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    except (LookupError, TypeError, AttributeError):
        raise UsageError(f"{index} is damaged: it has no weight_map") from None


def stored_names(folder: Path) -> dict[str, Path]:
    """The file of each tensor. Weights in torch's older format have no table of names, and give none."""
    names: dict[str, Path] = {}
    for file in weight_files(folder):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                names |= dict.fromkeys(tensors.keys(), file)
    return names


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _from_hub(path: str, with_weights: bool) -> Path:
    """Prefers the cached copy, which needs no network and keeps a requeued job on the same revision."""
    name, _, revision = path.removeprefix("hf://").rstrip("/").partition("@")
    download = partial(huggingface_hub.snapshot_download, name, revision=revision or None, ignore_patterns=["*/*"])
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision or None)
        if isinstance(cached, str) and _is_complete(Path(cached).parent, with_weights):
            return Path(cached).parent
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        folder = Path(download(allow_patterns=[*_SMALL_FILES, "model*.safetensors"] if with_weights else _SMALL_FILES))
        if with_weights and not _has_weights(folder):
            return Path(download(allow_patterns=["pytorch_model*.bin"]))
        return folder
    except Exception as error:
        cause = "HF_HUB_OFFLINE is set" if huggingface_hub.constants.HF_HUB_OFFLINE else _first_line(error)
        raise UsageError(
            f"{path} is not a folder or in the cache, and could not be downloaded ({cause}). "
            "Where compute nodes are offline, run `spmd_rl check` or `hf download` on the login node first"
        ) from error


def _is_complete(folder: Path, with_weights: bool) -> bool:
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return has_tokenizer and (not with_weights or _has_weights(folder))


def _from_url(url: str, with_weights: bool) -> Path:
    try:
        system, root = fsspec.core.url_to_fs(url)
        files = {Path(info["name"]).name: info for info in system.ls(root, detail=True) if info["type"] == "file"}
        # A model that changes at the source gets a new folder here.
        stamps = sorted((name, str(system.ukey(info["name"]))) for name, info in files.items())
        folder = cache_dir() / "models" / hashlib.sha256(repr((url, stamps)).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        weights = "*.safetensors" if fnmatch.filter(files, "*.safetensors") else "pytorch_model*.bin"
        with FileLock(folder / ".lock"):
            for pattern in [*_SMALL_FILES, weights] if with_weights else _SMALL_FILES:
                for name in fnmatch.filter(files, pattern):
                    _download(system, files[name]["name"], folder / name)
        return folder
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"cannot read {url}: {_first_line(error)}") from error


def _download(system: fsspec.AbstractFileSystem, source: str, target: Path) -> None:
    if not target.exists():
        draft = target.with_name(f".{target.name}.tmp")
        system.get_file(source, str(draft))
        publish(draft, target)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
