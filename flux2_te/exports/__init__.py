"""Other programs' caches: their caption rules, file names and layouts."""
