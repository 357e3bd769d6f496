"""The editor's instruction has a slip in the key, so it never sees the draft."""

from retinue import ChainAgent, LlmAgent


def build(field):
    writer = LlmAgent("writer", instruction="Write a notice.", output_key="draft")
    editor = LlmAgent("editor", instruction=f"Shorten this: {field}")
    return ChainAgent("notices", sub_agents=[writer, editor])


broken, mended = build("{drfat}"), build("{draft}")
