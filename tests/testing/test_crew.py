"""Crew files, and how a persona chooses its answer."""

import json

import pytest

from retinue import UsageError
from retinue.testing import Persona, delegate, run_multiagent

AS_JSON = json.dumps({"cook": {"facts": {"café": "crème"}}}, indent=2, ensure_ascii=False)
AS_YAML = "counterparties:\n  cook:\n    facts:\n      café: crème\n"


def answers(crew, *messages):
    report = run_multiagent(lambda: [delegate("cook", text) for text in messages], crew)
    return report.assert_healthy().final_output


def test_facts_come_first_in_their_order_then_the_script_then_the_default():
    persona = Persona(facts={"SALT": "a pinch", "sa": "never"}, script=[1, "two"], default="none")
    said = answers({"cook": persona}, "?", "unsalted", "?", "Salt", "?", "?")
    assert said == ["1", "a pinch", "two", "a pinch", "none", "none"]


def test_a_persona_may_be_null_or_carry_remarks():
    assert answers({"cook": None}, "?") == ["I am not sure."]
    remarks = {"name": "Chef", "goal": "Feed all", "expected": ["soup"], "default": {"price": 3}}
    assert answers({"cook": remarks}, "?") == ['{"price": 3}']


def test_data_whose_keys_resemble_a_replys_fields_is_data():
    crew = {"cook": {"default": {"states": ["raw"], "texts": 2}}}
    assert answers(crew, "?") == ['{"states": ["raw"], "texts": 2}']


def test_yaml_aliases_and_merges_are_expanded(write):
    text = "waiter: &base {default: &yes Gladly}\ncook:\n  <<: *base\n  facts: {soup: [*yes, *yes]}"
    assert answers(write("c.yaml", text), "soup", "?") == ['["Gladly", "Gladly"]', "Gladly"]


def repeated(first, repeat, levels):
    lines = [
        f"l{n}: &l{n} " + repeat.format(",".join([f"*l{n - 1}"] * 10)) for n in range(1, levels)
    ]
    return "cook:\n  default:\n    " + "\n    ".join([f"l0: &l0 {first}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        repeated("[]", "[{}]", 12),
        repeated("{a: 1}", "{{<<: [{}]}}", 12),
        repeated("x" * 20_000, "[{}]", 5),
        "cook: &all {default: [*all]}",
    ],
    ids=["lists", "merges", "text", "itself"],
)
def test_yaml_aliases_count_once_expanded(text, write):
    with pytest.raises(UsageError, match="more than 500,000 parts"):
        answers(write("c.yaml", text))


def test_a_function_may_have_a_counterparty_called_user():
    report = run_multiagent(lambda: delegate("user", "Sure?"), {"user": {"default": "Yes"}})
    assert (report.final_output, report.reached) == ("Yes", ["user"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.json", AS_JSON), ("c.yml", AS_YAML), ("c", AS_JSON), ("c", AS_YAML)]
)
def test_a_crew_file_is_read_as_people_save_it(name, text, encoding, write):
    path = write(name, text.replace("\n", "\r\n").encode(encoding))
    assert answers(path, "CAFÉ?") == ["crème"]


def test_yaml_keeps_words_and_times_as_typed(write):
    path = write("c.yaml", "cook:\n  facts: {on: no, when: 12:30, day: 2024-01-02, 7: 007}")
    assert answers(path, "on", "when", "day", "7") == ["no", "12:30", "2024-01-02", "007"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.json", '{"cook":\n  {"facts" {}}}', "line 2 column 12"),
        ("c.yaml", "cook:\n  facts: [a\nb: c", "line 3, column 2"),
        ("c.yaml", "cook: !!python/name:len", "not valid YAML"),
        ("c.json", "", "line 1 column 1"),
        ("c.yaml", "", "A crew maps names to personas"),
        ("c.json", b'{"caf\xe9": {}}', "Save it as UTF-8"),
        ("c.json", '{"cook": {}, "cook": {}}', "'cook' is given twice"),
        ("c.yaml", "cook:\ncook:\n", "'cook' is given twice"),
        ("c.json", ["cook"], "A crew maps names to personas"),
        ("c.json", {"cook": "soup"}, "Give its fields"),
        ("c.json", {"": {}}, "cannot name a persona"),
        ("c.json", {"cook": {"fact": {}}}, "'cook' has no field 'fact'. Did you mean 'facts'?"),
        ("c.json", {"cook": {"facts": ["a"]}}, "facts must map keywords"),
        ("c.json", {"cook": {"script": "soup"}}, "script must be a list"),
        ("c.yaml", "cook: {default: !!int many}", "not valid YAML"),
        ("c.json", {"cook": {"default": {"text": "", "tranfer": "x"}}}, "Did you mean 'transfer'?"),
        ("c.json", {"cook": {"default": {"escalate": "yes"}}}, "Expected `bool`"),
    ],
)
def test_a_bad_crew_file_is_refused_with_its_name(name, content, said, write):
    with pytest.raises(UsageError) as refusal:
        answers(write(name, content))
    assert said in str(refusal.value)
    assert name in str(refusal.value)
