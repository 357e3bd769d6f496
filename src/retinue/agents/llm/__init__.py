from retinue.agents.llm.agent import LlmAgent
from retinue.agents.llm.history import Summary, Window

__all__ = ["LlmAgent", "Summary", "Window"]
