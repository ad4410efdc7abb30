"""Run every ```python block of the docs, and of the released docs in released/.

The blocks of a page share one namespace. ```py blocks are not run.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELEASED_PAGES = sorted(Path(__file__).with_name("released").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *RELEASED_PAGES]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # Preserves line numbers.
        exec(compile(padding + block[1], str(page), "exec"), namespace)


def test_the_digits_command_trains_a_convolutional_network(train):
    text = (Path(__file__).parents[2] / "docs/lightning.md").read_text("utf-8")
    source, command = re.findall(r"^```\w+\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[:2]
    Path("digits.py").write_text(source)
    run = train(*command.replace("\\", "").split()[2:], quick=False)
    assert run.get_mean("accuracy") > 0.95 and run.get_mean("mcc") > 0.94
    assert "val_mcc" in (run.directory / "csv/version_0/metrics.csv").read_text()
