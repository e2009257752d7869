"""One-step DiMO distillation of an URSA teacher. docs/distillation.md has the maths."""
