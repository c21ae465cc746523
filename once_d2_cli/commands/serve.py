"""`once serve`"""

import argparse
import os
import re
import secrets
import socket
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from once_d2.web.app import create_app
from once_d2.web.security import LOOPBACK_HOSTS

from .labeling import open_session, open_stores


def run(args: argparse.Namespace) -> None:
    token = os.getenv("ONCE_TOKEN") or (None if args.host in LOOPBACK_HOSTS else secrets.token_urlsafe(24))
    if token and not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise ValueError("ONCE_TOKEN must have 16 or more letters, digits, - or _.")
    if not 0 <= args.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, got {args.port}.")
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    with TemporaryDirectory() as temporary, socket.create_server((args.host, args.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Avoids a 40 ms delay before each body.
        session = open_session(args, *open_stores(args.directory or Path(temporary), args.annotations))
        with closing(session.search):
            session.search.start_threads()
            config = uvicorn.Config(create_app(session, token), log_level="warning", ws="none")
            host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(args.host, args.host)
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
            print(f"Open {address}{f'?token={token}' if token else ''}")
            print(f"Annotations are saved to {session.store.path}, and classes to {session.service.class_file}.")
            if not args.directory:
                print("No directory was given, so uploaded images and their annotations are deleted on exit.")
            print("Ctrl+C stops the server.", flush=True)
            uvicorn.Server(config).run([listener])
