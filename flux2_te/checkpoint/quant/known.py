"""The quantised formats that safetensors files are read in."""

from flux2_te.checkpoint.quant.base import Format
from flux2_te.checkpoint.quant.block_fp8 import BlockScaledFp8
from flux2_te.checkpoint.quant.bnb import FourBit
from flux2_te.checkpoint.quant.comfy_fp8 import TensorScaledFp8
from flux2_te.checkpoint.quant.comfy_grouped import GroupedInt8
from flux2_te.checkpoint.quant.comfy_int8 import Int8
from flux2_te.checkpoint.quant.convert_to_quant import RowOrBlockScaled
from flux2_te.checkpoint.quant.mlx import Mlx
from flux2_te.checkpoint.quant.mxfp8 import Mxfp8
from flux2_te.checkpoint.quant.nvfp4 import Nvfp4
from flux2_te.checkpoint.quant.nvfp4_smoothed import SmoothedNvfp4
from flux2_te.checkpoint.quant.quanto import Quanto
from flux2_te.checkpoint.quant.sdnq import Sdnq

FORMATS: tuple[type[Format], ...] = (
    Quanto,
    Mlx,
    Sdnq,
    FourBit,
    SmoothedNvfp4,
    TensorScaledFp8,
    Nvfp4,
    Mxfp8,
    Int8,
    GroupedInt8,
    RowOrBlockScaled,
    BlockScaledFp8,
)
READ = f"bf16, fp16, fp32, {', '.join(format.title for format in FORMATS)} and GGUF are read"
