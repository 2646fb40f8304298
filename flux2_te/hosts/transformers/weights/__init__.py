"""The parameters of a `TextEncoder`: true values when they are read, and no memory until then."""
