"""`spmd_rl export`: a checkpoint as a Hugging Face folder, a layer at a time, on the CPU."""

from pathlib import Path

import torch

from spmd_rl.config.schema import ModelConfig
from spmd_rl.console import say
from spmd_rl.errors import UsageError
from spmd_rl.pretrained.instantiate import as_on_disk, saved_tensors, skeleton
from spmd_rl.pretrained.source import ModelSource
from spmd_rl.run.checkpoint import METADATA_FOLDER, Checkpoint
from spmd_rl.run.export import export_model
from spmd_rl.storage import require_writable

DTYPES = ("auto", "bfloat16", "float16", "float32")


def export(checkpoint_path: str, output: str, dtype_name: str, trust_remote_code: bool) -> None:
    folder = Path(output).expanduser().resolve()
    if dtype_name not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype_name!r}")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"OUTPUT_DIR: {output} exists already, and is not an empty folder")
    require_writable(folder.parent, "OUTPUT_DIR")
    checkpoint = Checkpoint.named_by_user(checkpoint_path, "CHECKPOINT")
    source = ModelSource(ModelConfig(str(checkpoint.folder / METADATA_FOLDER), trust_remote_code))
    dtype = source.config.dtype if dtype_name == "auto" else getattr(torch, dtype_name)
    model = skeleton(source.config, trust_remote_code)
    shapes, parameters = saved_tensors(model), dict(model.named_parameters())

    def read(names: list[str]) -> dict[str, torch.Tensor]:
        tensors = {
            name: torch.empty(shapes[name].shape, dtype=dtype if name in parameters else shapes[name].dtype)
            for name in names
        }
        checkpoint.load_into({"model": tensors}, group=None)
        return tensors

    export_model(folder, as_on_disk(model, shapes, read), source, model, dtype, {"step": checkpoint.step})
    say(f"wrote the model of step {checkpoint.step} to {output}")
