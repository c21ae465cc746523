"""The documented import path of the trainer's checkpointer."""

from once_d2.checkpoint import OnceCheckpointer

__all__ = ["OnceCheckpointer"]
