"""Host memory that a GPU copies to and from at full speed."""

import mmap
import weakref
from functools import lru_cache

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

_SMALL_BYTES = 1 << 20


def zeros_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros in host memory, sharded as `tensor` is."""
    if not isinstance(tensor, DTensor):
        return _zeros_like(tensor)
    local = _zeros_like(tensor.to_local())
    mesh = mesh_on_host(tensor.device_mesh, *tensor.device_mesh.get_all_groups())
    return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


@lru_cache(maxsize=4)
def mesh_on_host(mesh: DeviceMesh, *groups: ProcessGroup) -> DeviceMesh:
    """The same mesh for host tensors. It only says which rank has which part: nothing is sent over it."""
    if mesh.ndim == 1:
        return DeviceMesh.from_group(groups[0], "cpu")
    return DeviceMesh.from_group(list(groups), "cpu", mesh.mesh, mesh_dim_names=mesh.mesh_dim_names)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Host zeros, pinned if `tensor` is on a GPU. torch's own pinning could take twice the memory."""
    if not tensor.is_cuda or tensor.nbytes < _SMALL_BYTES:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)
    host = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
    runtime = torch.cuda.cudart()
    host.zero_()  # on all cores; pinning would touch the pages one by one
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    weakref.finalize(pages, runtime.cudaHostUnregister, host.data_ptr())
    return host
