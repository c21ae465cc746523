"""Starting several processes. detectron2's `launch` does it for GPUs only."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2 import engine
from detectron2.utils import comm
from torch import distributed, multiprocessing

from once_d2.errors import ModelError


def launch(
    main: Callable[..., None], processes: int, machines: int, machine_rank: int, url: str, args: tuple, device: str
) -> None:
    """Run `main(*args)` in `processes` on each machine: one for each GPU, or on a CPU over gloo."""
    if torch.device(device).type == "cuda" or processes * machines == 1:
        engine.launch(main, processes, machines, machine_rank, url, args=args)
        return
    if url == "auto":
        raise ModelError("On a CPU, --dist-url needs an address such as tcp://127.0.0.1:29500.")
    threads = max(torch.get_num_threads() // processes, 1)
    multiprocessing.spawn(_run_cpu_worker, (main, processes, machines, machine_rank, url, threads, args), processes)


def _run_cpu_worker(
    local_rank: int,
    main: Callable[..., None],
    processes: int,
    machines: int,
    machine_rank: int,
    url: str,
    threads: int,
    args: tuple[Any, ...],
) -> None:
    torch.set_num_threads(threads)
    rank = machine_rank * processes + local_rank
    distributed.init_process_group("gloo", url, world_size=machines * processes, rank=rank)
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(processes)
    try:
        main(*args)
        comm.synchronize()
    finally:
        distributed.destroy_process_group()
