"""The one loop: devices, sharding, optimisers, checkpoints and metrics. It knows no recipe."""
