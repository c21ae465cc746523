"""Fetching a backbone's weights from the Hugging Face hub, and verifying them."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from once_d2.errors import ModelError

_WEIGHTS = "model.safetensors"
_SHA256_LENGTH = 64


class Pin(NamedTuple):
    revision: str
    sha256: str


# The weights that the zoo's heads were trained on, and that class files depend on.
PINS = {
    "timm/resnet18.a1_in1k": Pin(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf", "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    ),
    "timm/resnet50.a1_in1k": Pin(
        "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
    ),
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": Pin(
        "c04b5193082a8d5b0c4856c7937384a48136c5de", "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d"
    ),
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": Pin(
        "3b06466a5548c52b8b98822e1390987695fcbf82", "c24ecfb4a1d8ca79193f6b9efcffc461872a09ddac43a0931357e4802931a006"
    ),
}


def fetch_pinned_weights(repository: str) -> Path:
    """The verified weights of one of `PINS`. A cached copy needs no network."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    pin = PINS[repository]
    try:
        path = Path(hf_hub_download(repository, _WEIGHTS, revision=pin.revision))
    except (EntryNotFoundError, HfHubHTTPError):
        # A mirror or a copied cache may have only the main branch, which serves if its weights are the same.
        path = Path(hf_hub_download(repository, _WEIGHTS))
    _verify_digest(path, pin.sha256, repository)
    return path


def verify_cached_weights(repository: str) -> None:
    """For a backbone without a pin. The hub's cache names each large file after its SHA-256."""
    from huggingface_hub import try_to_load_from_cache

    cached = None
    with suppress(ValueError):  # Not a plain repository name.
        cached = try_to_load_from_cache(repository, _WEIGHTS)
    if isinstance(cached, str) and len(digest := Path(cached).resolve().name) == _SHA256_LENGTH:
        _verify_digest(Path(cached), digest, repository)


def format_download_command(repository: str) -> str:
    return f"hf download {repository}" + (f" --revision {PINS[repository].revision}" if repository in PINS else "")


def _verify_digest(path: Path, expected: str, repository: str) -> None:
    with open(path, "rb") as file:
        actual = hashlib.file_digest(file, "sha256").hexdigest()
    if actual != expected:
        raise ModelError(
            f"{path} is damaged or incomplete, or holds other weights: its SHA-256 is {actual}, expected {expected}. "
            f"Replace it with `{format_download_command(repository)} --force-download`."
        )
