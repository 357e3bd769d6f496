from retinue.agents.llm.agent import LlmAgent as LlmAgent
from retinue.agents.llm.history import Summary as Summary
from retinue.agents.llm.history import Window as Window
