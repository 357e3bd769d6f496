"""The summary runs beside the research that it is to sum up."""

from retinue import ChainAgent, LlmAgent, ParallelAgent

research = LlmAgent("research", instruction="List the facts.", output_key="facts")
summary = LlmAgent("summary", instruction="Sum up: {facts}")

broken = ParallelAgent("brief", sub_agents=[research, summary])
mended = ChainAgent("brief", sub_agents=[research, summary])
