"""How the shards of an engine find each other. Each rank starts the one on its own GPU, as a node of its own."""

import socket
import tempfile
from multiprocessing import util
from typing import Any

import torch.distributed as dist
from sglang.srt.utils.network import get_local_ip_auto

from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import ranks_per_gpu

_JOIN_A_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # tells torch that the store exists already


class Rendezvous:
    """The shards' rendezvous: a file, or a port that is bound already, so that no other process can take it."""

    def __init__(self, tp_group: Ranks) -> None:
        self.arguments: dict[str, Any] = {}
        if tp_group.size == 1:
            file = f"file://{tempfile.mkdtemp(dir=util.get_temp_dir())}/rendezvous"
            self.environment = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": file, _JOIN_A_STORE: "False"}
            return
        self.environment = {"SGLANG_BLOCK_NONZERO_RANK_CHILDREN": "0", _JOIN_A_STORE: "True"}
        self.arguments = {"tp_size": tp_group.size, "nnodes": tp_group.size, "node_rank": tp_group.rank}
        self.arguments["dist_init_addr"] = tp_group.on_first(self._open_store)
        if ranks_per_gpu() > 1:  # its kernels spin until their peers run, which on one GPU is a time slice later
            self.arguments["disable_custom_all_reduce"] = True

    def _open_store(self) -> str:
        host = get_local_ip_auto()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
