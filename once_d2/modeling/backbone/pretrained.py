"""Weights that come from timm: keeping them out of checkpoints while they are unchanged, and folding BatchNorm."""

from itertools import pairwise
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from once_d2.errors import ModelError

from .hub import PINS, fetch_pinned_weights, format_download_command, verify_cached_weights


def create_timm_model(timm_name: str, pretrained: bool = True, **options: Any) -> Any:
    """`timm.create_model`. Pretrained weights are downloaded on first use, and verified on every load."""
    import timm  # Slow to import, and a compiled backbone needs none of it.
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository = getattr(timm.models.get_pretrained_cfg(timm_name), "hf_hub_id", None) or timm_name
    try:
        if pretrained and repository in PINS:
            options["pretrained_cfg_overlay"] = {"file": str(fetch_pinned_weights(repository))}
        elif pretrained:
            verify_cached_weights(repository)
        return timm.create_model(timm_name, pretrained=pretrained, **options)
    except LocalEntryNotFoundError as error:
        raise ModelError(
            f"The backbone {timm_name} is not on this machine, and huggingface.co cannot be reached. Run "
            f"`{format_download_command(repository)}` where it can, and copy the directory "
            f"models--{repository.replace('/', '--')} from that machine's ~/.cache/huggingface/hub to this one's."
        ) from error
    except SafetensorError as error:
        raise ModelError(
            f"The weights of the backbone {timm_name} are damaged or incomplete ({error}). "
            f"Replace them with `{format_download_command(repository)} --force-download`."
        ) from error


def exclude_from_checkpoints(parent: nn.Module, child: str) -> None:
    """The weights of `parent`'s submodule `child` are neither saved nor expected on loading."""

    def remove_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for key in module.get_submodule(child).state_dict(prefix=f"{prefix}{child}."):
            del state[key]

    def add_current_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.update(module.get_submodule(child).state_dict(prefix=f"{prefix}{child}."))

    parent.register_state_dict_post_hook(remove_weights)
    parent.register_load_state_dict_pre_hook(add_current_weights)


def make_optional_in_checkpoints(parent: nn.Module, child: str) -> None:
    """Loading a checkpoint with none of `child`'s weights, which was made while they were frozen, keeps them."""

    def add_current_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        current_weights = module.get_submodule(child).state_dict(prefix=f"{prefix}{child}.")
        if state.keys().isdisjoint(current_weights):
            state.update(current_weights)

    parent.register_load_state_dict_pre_hook(add_current_weights)


def fold_batch_norms(resnet: nn.Module) -> None:
    """In a timm ResNet, each norm is the sibling after its convolution."""
    for module in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
