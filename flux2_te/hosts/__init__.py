"""What an encoder needs to work inside another program."""
