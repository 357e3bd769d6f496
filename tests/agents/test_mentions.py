import pytest

from retinue.agents.mentions import mentions

NAMES = ["Lead", "Lead_Tester", "Dr Who", "Dr", "_x", "code-rev", "code", "小明"]


@pytest.mark.parametrize(
    "text",
    [
        "**@Lead_Tester** go",
        r"@Lead\_Tester go",
        r"@Lead\\_Tester go",
        "_@Lead_Tester_ go",
        "__@Lead_Tester__, go",
        r"***\@lead\_tester***: go",
        "@**Lead_Tester** go",
        "@_Lead_Tester_ go",
        "~~@Lead_Tester~~",
        "_over to @Lead_Tester_.",
        "[@Lead_Tester](https://example.com/@Lead)",
        "@Lead&#95;Tester",
    ],
)
def test_markdown_is_read_through_and_never_reaches_a_shorter_name(text):
    assert mentions(text, NAMES) == (["Lead_Tester"], [])
    known, unknown = mentions(text, ["Lead"])
    assert (known, [word.casefold() for word in unknown]) == ([], ["lead_tester"])


@pytest.mark.parametrize(
    ("text", "known"),
    [
        ("_@Lead_ and _@Dr_", ["Lead", "Dr"]),
        ("_@Lead__@Dr_", ["Lead", "Dr"]),
        ("@Dr\nWho", ["Dr Who"]),
        (r"@code\-rev", ["code-rev"]),
        ("@_x", ["_x"]),
        ("_@小明_看看", ["小明"]),
        ("first_@lead.com, `@Lead`, snake_@Lead", []),
    ],
)
def test_other_shapes(text, known):
    assert mentions(text, NAMES) == (known, [])
