"""Trainers' own config files, read into the caches that they will ask for."""
