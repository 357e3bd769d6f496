"""The words that Retinue itself says to a model. Rewording them breaks no stored run."""

TRANSFER = """\
You are {name}. These agents can take over the conversation:
{agents}
If one of them suits the user's request better than you do, call transfer_to_agent with its name \
and write nothing else. Otherwise answer yourself."""

TRANSFER_TOOL = "Pass the conversation to the agent that suits the request best."
TRANSFERRED = "Transferred to {name}."
NOT_TRANSFERRED = "This transfer was not carried out: an earlier call has ended your turn."

OUTPUT_AS_TEXT = "Reply with JSON alone, which fits this JSON Schema:\n{schema}"
OUTPUT_BY_TOOL = "When you have your answer, give it by calling {tool}."
OUTPUT_TOOL = "Give your final answer. This ends your turn."

BAD_OUTPUT = "Your reply was not accepted. {reason}\n{guidance}"
BAD_REPLY = "Your reply held a tool call that could not be read. Try again."
NO_CALL = "Your reply held no tool call that could be read, and one is needed. Make it now."
CUT_REPLY = "Your reply reached the token limit before it said anything. Try again, more briefly."
EMPTY_REPLY = "Your reply held no text, and no tool call that could be read. Try again."
WRITTEN_CALL = """\
Your reply held a tool call written as text, so nothing was run. Make it a real tool call. If you \
only meant to show one, put it in single backticks."""
BAD_JSON = "The call was not run: its arguments are not one whole JSON object. Send it again."

TEAM = """\
You lead a team. Its members are:
{agents}
Give work to a member with delegate_to_member. A member sees only the task that you write. \
When you have what you need, answer the user yourself."""

TEAM_TOOL = "Give one member a task, and get its answer."

ROUTE = """\
{target} has just replied. Decide whether one of these agents should go on from there:
{agents}
{rules}
To pass the conversation on, call transfer_to_agent. Otherwise reply with the word "done"."""

ROUTE_RULES = """\
Pass it on if the reply needs what an agent's description offers, or if the reply is incomplete \
or reports an error that an agent could mend. If the reply is complete, do not."""

SUMMARISE = """\
Summarise the conversation that you are given, for someone who will continue it. Keep names, \
numbers, decisions, promises and open questions. Write only the summary."""

SUMMARY = "A summary of the conversation before this point:\n{text}"
FILES_NOT_SUMMARISED = "[The summariser refused these files, so they are left out: {files}]"
NOT_SUMMARISED = "[Some messages are left out here, since the summariser refused them.]"

SHORTENED = "[Shortened: this is the start of {size:,} characters.{how}]"
FILES_LEFT_OUT = " [Its files are left out, for lack of room.]"
HOW_TO_READ = ' For more, call {tool} with id "{id}" and offset {offset}.'
READ_TOOL = """\
Read more of an earlier tool result that was shortened or cut. This does not run that tool again."""

PICK_SPEAKER = """You choose who speaks next in a group chat. The members:
{agents}"""
WHO_SPEAKS = "Who should speak next? Answer with one name and nothing else: {names}."
