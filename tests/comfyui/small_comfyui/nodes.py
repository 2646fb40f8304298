class Loader:
    @staticmethod
    def INPUT_TYPES():
        return {"required": {"type": (["wan", "lumina2", "flux2", "krea2"],)}}


NODE_CLASS_MAPPINGS = {"CLIPLoader": Loader}
