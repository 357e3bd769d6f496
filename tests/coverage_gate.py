"""The end of `make coverage`: fail unless each measured package is covered on its own.

coverage.py's own `fail_under` takes one figure for all files, and mixes lines into it, so a
package can pass it with far fewer of its branches taken.
"""

import json
import sys
import tomllib
from pathlib import Path

LEAST = 95  # Per cent, of branches and of lines.
COUNTS = {"branches": "num_branches", "lines": "num_statements"}


def main() -> None:
    config = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["coverage"]
    files = json.loads(Path(config["json"]["output"]).read_bytes())["files"]
    short = []
    for package in config["run"]["source_dirs"]:
        own = [
            file["summary"] for name, file in files.items() if Path(name).is_relative_to(package)
        ]
        for what, count in COUNTS.items():
            covered = sum(summary[f"covered_{what}"] for summary in own)
            total = sum(summary[count] for summary in own)
            print(f"{package}: {covered} of {total} {what}, {covered / (total or 1):.2%}")
            if not total or 100 * covered < LEAST * total:
                short.append(f"the {what} of {package}")
    if short:
        sys.exit(f"Under {LEAST}% covered: {', '.join(short)}. Test what the report lists.")


if __name__ == "__main__":
    main()
