"""Rewrite the manual's tables of settings from the code: `python docs/update_tables.py`.

A table stands between `<!-- settings: NAME -->` and `<!-- end -->`. NAME is a shared group, or a
recipe, whose table has all that it adds to the shared groups or changes in them.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from trainer.config.manual import Entry, entries
from trainer.config.settings import LoaderSettings, OptimizerSettings, ScheduleSettings, Settings
from trainer.recipes import BUILT_IN, declaration_of

TABLE = re.compile(r"<!-- settings: (\w+) -->\n.*?<!-- end -->", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Shared(Settings):
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings


def listed(name: str) -> list[Entry]:
    shared = list(entries(Shared))
    if name not in BUILT_IN:
        return [entry for entry in shared if entry.key.startswith(f"{name}.")]
    classes = {entry.declared_in for entry in shared}
    own = [e for e in entries(declaration_of(name).settings) if e.declared_in not in classes]
    return sorted(own, key=lambda entry: not entry.key.startswith(f"{name}."))


def table(found: re.Match[str]) -> str:
    lines = [f"<!-- settings: {found[1]} -->", "| Setting | Default | Meaning |", "|---|---|---|"]
    for entry in listed(found[1]):
        default = entry.default if entry.default == "required" else f"`{entry.default}`"
        lines.append(f"| `{entry.key}`{' †' * entry.is_fixed} | {default} | {entry.meaning} |")
    return "\n".join([*lines, "<!-- end -->"])


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(TABLE.sub(table, page.read_text(encoding="utf-8")), encoding="utf-8")
