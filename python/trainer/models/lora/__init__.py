"""Low-rank adapters. `lora.library` has peft's, and is apart since peft is slow to import."""

from trainer.models.lora.merge import WholeReader, merged
from trainer.models.lora.per_call import AdaptableLinear, adapter_of, add_adapter, initial_rows

__all__ = ["AdaptableLinear", "WholeReader", "adapter_of", "add_adapter", "initial_rows", "merged"]
