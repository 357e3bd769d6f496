"""Language models, and the strings that name them."""

from retinue.models.anthropic import AnthropicModel
from retinue.models.chat import ChatCompletionsModel
from retinue.models.gemini import GeminiModel
from retinue.models.resolve import resolve
from retinue.models.responses import OpenAIResponsesModel

__all__ = [
    "AnthropicModel",
    "ChatCompletionsModel",
    "GeminiModel",
    "OpenAIResponsesModel",
    "resolve",
]
