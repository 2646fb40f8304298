"""ComfyUI's node and switch. Nothing else imports ComfyUI, and this only once one is used."""

from flux2_te.comfyui import switch
from flux2_te.comfyui.loader import Flux2TELoader

NODE_CLASS_MAPPINGS = {"Flux2TELoader": Flux2TELoader}
NODE_DISPLAY_NAME_MAPPINGS = {"Flux2TELoader": "Load CLIP (flux2-te)"}

switch.install()

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
