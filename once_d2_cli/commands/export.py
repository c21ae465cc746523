"""`once export`"""

import argparse

from once_d2.export import export
from once_d2.utils.files import check_output_directory

from . import common


def run(args: argparse.Namespace) -> None:
    check_output_directory(args.output)
    path = common.get_class_file_path(args)
    if args.classes:
        common.check_class_file_exists(path)
    names = export(args.model, args.output, path if path.exists() else None, base_classes=args.base_classes)
    print(f"Saved {', '.join(names)} to {args.output}")
