"""The client of `flux2-te serve`. No torch."""
