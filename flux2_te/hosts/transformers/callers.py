"""Tells why a program looks through the stand-in's modules, from the code that is looking.

A quantiser and a LoRA both search for linear layers. The first may find none, since the stand-in
saves the memory in its own way. The second must find the real ones. Code that is not listed here
counts as the second kind, so a list that is out of date costs memory and never a right result.
"""

import re
import sys
from enum import Enum, auto
from types import FrameType

_PASSING = ("torch.nn.modules.", "flux2_te.hosts.transformers.")
# Methods of torch's Module that move a model or set its flags.
_BOOKKEEPING = ("_apply", "train", "requires_grad_", "zero_grad")
_SAVES_MEMORY = re.compile(r"quanto|quanti[sz]|torchao|sdnq|memory_management|ramtorch")
# Code that asks where a model is, or how it is stored, as module:function.
_ONLY_LOOKS = re.compile(
    r"accelerate\.(big_modeling|hooks|utils\.(modeling|offload)):.*"
    r"|accelerate\.(accelerator:(prepare|prepare_model|verify_device_map)|utils\.other:.*)"
    r"|diffusers\.(hooks\.\w+|pipelines\.pipeline_(loading_)?utils):.*"
    r"|diffusers\.utils\.torch_utils:get_module_execution_device"
    r"|diffusers\.modular_pipelines\.(components_manager|modular_pipeline):.*"
    r"|torch\._dynamo\..*"
    r"|simpletuner\.helpers\.models\.common:(_is_bitsandbytes_model|unload_text_encoder)"
)


class Purpose(Enum):
    HARMLESS = auto()
    SAVES_MEMORY = auto()
    UNKNOWN = auto()


def caller() -> tuple[Purpose, str]:
    """Returns the purpose and the name of the nearest code outside torch's modules and our own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module == "torch.nn.modules.module" and function in _BOOKKEEPING:
            return Purpose.HARMLESS, module
        if not module.startswith(_PASSING) and function not in ("<genexpr>", "<listcomp>"):
            if _ONLY_LOOKS.fullmatch(f"{module}:{function}"):
                return Purpose.HARMLESS, module
            purpose = Purpose.SAVES_MEMORY if _SAVES_MEMORY.search(module) else Purpose.UNKNOWN
            return purpose, f"{module}.{function}"
        frame = frame.f_back
    return Purpose.UNKNOWN, "the program"
