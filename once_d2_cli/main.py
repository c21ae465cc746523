"""Running a subcommand, and reporting an error in one line."""

import atexit
import gc
import logging
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from .arguments import build_parser

_EXTRAS = {"av": "video", "fastapi": "serve", "onnx": "export", "onnxscript": "export", "uvicorn": "serve"}
_EXTRAS |= {"shapely": "masks", "supervision": "video", "trackers": "video", "transformers": "masks"}
_EXTRAS |= {"pydantic": "serve"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return the exit status."""
    args = build_parser().parse_args(argv)
    loggers, handler = [logging.getLogger(name) for name in ("once_d2", __package__)], logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"once {args.command}: %(message)s"))
    for logger in loggers:
        logger.addHandler(handler)
    try:
        _run_command(args)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"once {args.command}: error: {' '.join(_format_error(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    return 0


def _run_command(args: Namespace) -> None:
    warnings.filterwarnings("ignore", "`torch.jit.script` is")  # From importing fvcore and Detectron2.
    command = _import_without_gc(f"{__package__}.commands.{args.command.replace('-', '_')}")
    from once_d2 import configure_process, model_zoo  # Not before the arguments are parsed: it imports PyTorch.

    configure_process()
    if "model" in args and args.model is None:
        args.model = model_zoo.DEFAULT_MODEL
    command.run(args)


def _import_without_gc(name: str) -> ModuleType:
    """Collecting garbage among PyTorch's long-lived objects costs a second as they load, and nearly another at exit."""
    if "torch" in sys.modules:
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        if "triton" in sys.modules:  # It comes with PyPI's PyTorch, and reports frozen objects as leaks at exit.
            atexit.register(gc.unfreeze)


def _format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return (
            f"This needs {error.name}. Install once_d2 with its extra, as in `pip install '.[{_EXTRAS[error.name]}]'`."
        )
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
