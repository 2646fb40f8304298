"""Turns prompts into the engine's requests, or sends them to a service."""
