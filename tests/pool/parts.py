"""Models and checks that the tests of pools share."""

from retinue.testing import FunctionModel


def saying(text):
    return FunctionModel(lambda request: text)


async def heard_by(agent):
    return [message.text for message in (await agent.session()).messages if message.role == "user"]
