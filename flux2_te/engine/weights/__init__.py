"""Where weights live: on the device, streamed to it, or left in their files."""
