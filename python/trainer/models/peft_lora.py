from trainer.models.lora.library import add_lora

__all__ = ["add_lora"]
