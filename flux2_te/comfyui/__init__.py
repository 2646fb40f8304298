"""The ComfyUI node. Nothing else imports ComfyUI, and this only once the node is used."""

from flux2_te.comfyui.loader import Flux2TELoader

NODE_CLASS_MAPPINGS = {"Flux2TELoader": Flux2TELoader}
NODE_DISPLAY_NAME_MAPPINGS = {"Flux2TELoader": "Load CLIP (flux2-te)"}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
