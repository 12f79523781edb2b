"""The process group: CUDA and NCCL where there are GPUs, gloo where there are none."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed
import torch.utils.deterministic
from torch.distributed import ReduceOp

_TIMEOUT = timedelta(minutes=30)


def start(rank: int, world_size: int, deterministic: bool) -> torch.device:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = None
    if _is_loopback(address):
        # Left to themselves, torch's store listens on every interface and the backends on the host's public one.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
    store = torch.distributed.TCPStore(address, port, world_size, rank == 0, _TIMEOUT, master_listen_fd=listener)

    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic)
        # It would write over every new tensor.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    else:
        device, backend = torch.device("cpu"), "gloo"
        # The same sums without a minute of compiling, and no files left in /dev/shm after a kill.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
    deepspeed.init_distributed(dist_backend=backend, auto_mpi_discovery=False)
    return device


def reduced(values: torch.Tensor, how: Any = ReduceOp.SUM) -> torch.Tensor:
    """Over the ranks, in place."""
    torch.distributed.all_reduce(values, how)
    return values


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
