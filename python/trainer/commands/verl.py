from trainer.commands.request import request_to_plan

__all__ = ["request_to_plan"]
