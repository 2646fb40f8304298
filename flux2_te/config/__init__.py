"""What can be asked for: options, recipes and a trunk's sizes. No torch."""
