"""Makes the table in docs/reference/operators.md: `python -m tests.ops.table`.

Nothing declares an operator's types, so a small node of each is tried in every type that its schema allows.
"""

from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/reference/operators.md"
MARKER = "<!-- The rest is written by `python -m tests.ops.table`. -->\n"
