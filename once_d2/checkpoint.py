"""Loading weights strictly. detectron2's checkpointer only warns when they do not fit, and leaves random ones."""

import io
import os
import pickle
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from safetensors import SafetensorError
from safetensors.torch import save

from once_d2.errors import ClassFileError, ModelError
from once_d2.utils.files import write_atomically

FINAL_WEIGHTS = "model_final.safetensors"  # In a training run's directory, beside config.yaml.


class OnceCheckpointer(DetectionCheckpointer):
    """Reads .safetensors and .pth files, and never runs code from them."""

    def load(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path = os.fspath(path)
        if path and not self.path_manager.isfile(path):
            raise ModelError(f"The weights {path} do not exist.")
        try:
            return super().load(path, *args, **kwargs)
        except (ClassFileError, ModelError) as error:
            raise ModelError(f"Cannot use the weights {path}: {error}.") from error

    def save(self, name: str, **extra_state: Any) -> None:
        """As detectron2's, but a full disk or a crash leaves an earlier checkpoint of this name whole."""
        if self.save_dir and self.save_to_disk:
            states = {key: each.state_dict() for key, each in self.checkpointables.items()}
            self.logger.info("Saving checkpoint to %s", path := os.path.join(self.save_dir, f"{name}.pth"))
            buffer = io.BytesIO()
            torch.save({"model": self.model.state_dict()} | states | extra_state, buffer)
            write_atomically(path, buffer.getvalue())
            self.tag_last_checkpoint(f"{name}.pth")

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        write_atomically(os.path.join(self.save_dir, "last_checkpoint"), last_filename_basename.encode())

    def save_final_weights(self) -> None:
        """The model alone, without the optimizer: what `Detector.load` opens and the model zoo ships."""
        if self.save_to_disk:
            tensors = {key: value.cpu().contiguous() for key, value in self.model.state_dict().items()}
            write_atomically(os.path.join(self.save_dir, FINAL_WEIGHTS), save(tensors))

    def _load_file(self, filename: str) -> dict[str, Any]:
        try:
            if filename.endswith(".safetensors"):
                return super()._load_file(filename)
            checkpoint = torch.load(filename, map_location="cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
            raise ModelError("the file is damaged, or holds something other than tensors") from error
        return checkpoint if "model" in checkpoint else {"model": checkpoint}

    def _load_model(self, checkpoint: dict[str, Any]) -> None:
        self.model.code_book.records = {}  # So that its old classes' shapes are not compared with the new ones'.
        incompatible = super()._load_model(checkpoint)
        shape_errors = {
            key: f"{key} is {list(saved)}, not {list(expected)}"
            for key, saved, expected in incompatible.incorrect_shapes
        }
        errors = [
            *shape_errors.values(),
            *(f"{key} is missing" for key in incompatible.missing_keys if key not in shape_errors),
            *(f"{key} is not in the model" for key in incompatible.unexpected_keys),
        ]
        if errors:
            raise ModelError(f"they do not fit the config in {len(errors)} keys: {'; '.join(errors[:3])}")
