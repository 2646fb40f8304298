"""The four public names of `flux2_te.kernels`. The trunk does not use them."""
