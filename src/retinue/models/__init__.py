"""Language models, and the strings that name them."""

from retinue.models.chat import ChatCompletionsModel
from retinue.models.resolve import resolve

__all__ = ["ChatCompletionsModel", "resolve"]
