"""Language models, and the strings that name them."""

from retinue.kernel import ForeignModel
from retinue.models.anthropic import AnthropicModel
from retinue.models.bridge import PydanticAIModel
from retinue.models.chat import ChatCompletionsModel
from retinue.models.gemini import GeminiModel
from retinue.models.local import LocalModel
from retinue.models.resolve import resolve as resolve
from retinue.models.responses import OpenAIResponsesModel
from retinue.models.wrappers import Fallback, Priced, Throttled

__all__ = [
    "AnthropicModel",
    "ChatCompletionsModel",
    "Fallback",
    "ForeignModel",
    "GeminiModel",
    "LocalModel",
    "OpenAIResponsesModel",
    "Priced",
    "PydanticAIModel",
    "Throttled",
]
