"""Toy tasks that URSA's recipes can learn on a CPU in minutes."""
