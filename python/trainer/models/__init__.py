"""Networks, noise processes, samplers and decoders."""
