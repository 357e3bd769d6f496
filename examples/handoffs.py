"""Handoffs: sales and support pass the customer to each other, and whoever has them keeps them.

RETINUE_MODEL=local python examples/handoffs.py
"""

from retinue import LlmAgent, Runner, handoff_graph

sales = LlmAgent(
    name="sales",
    description="Prices, plans and upgrades",
    instruction=(
        "You work in sales. Basic costs 5 euros a month and Pro 12. "
        "For a technical or account problem, call transfer_to_support."
    ),
)

support = LlmAgent(
    name="support",
    description="Logins, passwords and technical problems",
    instruction=(
        "You work in support. Reply yourself, in two sentences, unless you are asked about prices. "
        "Passwords are reset with 'Forgot password'. A missing email is usually in the spam folder."
    ),
)

agent = handoff_graph([sales, support])

if __name__ == "__main__":
    runner = Runner(agent)
    for text in ["I can't log in to my account.", "I tried that, but no email came."]:
        result = runner.run_sync(text, session_id="visit")
    for message in result.messages:
        calls = ", ".join(f"{call.name}()" for call in message.tool_calls)
        said = f"-> {message.transfer}" if message.transfer else message.text or calls
        print(f"{message.agent or 'user'}: {said}")
