"""Returns to the system what torch keeps after an engine has gone."""

import gc

import torch


def release_memory() -> None:
    gc.collect()
    if not torch.cuda.is_initialized():
        return
    # cuBLAS's workspaces are made anew when needed, but a live graph may point into them.
    if not any(type(thing) is torch.cuda.CUDAGraph for thing in gc.get_objects()):
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    getattr(torch._C, "_host_emptyCache", int)()  # pinned memory; torch 2.5 cannot free it
