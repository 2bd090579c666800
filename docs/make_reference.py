"""Writes reference.md from the definitions of the options and commands."""

from pathlib import Path

from nbdist.cli import TERMINAL
from nbdist.notebook.commands import NOTEBOOK
from nbdist.options.cell import CELL_OPTIONS
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import describe_options

PAGE = Path(__file__).with_name("reference.md")


def option_table(options):
    usages = [describe_options([each]).splitlines()[0].strip() for each in options]
    cells = [(f"`{usage}`", each.help) for usage, each in zip(usages, options, strict=True)]
    rows = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in cells]
    return "\n".join(f"| {row} |" for row in ["option | meaning", "--- | ---", *rows])


def command_sections(table):
    for name, command in table.commands.items():
        options = command.options
        own = [each for each in options if each not in CLUSTER_OPTIONS]
        yield f"### `{table.program} {name}`"
        yield command.help
        if own:
            yield option_table(own)
        shared = [each.flag for each in options if each not in own]
        if 0 < len(shared) < len(CLUSTER_OPTIONS) / 2:
            yield f"Of the cluster options it takes {', '.join(f'`{flag}`' for flag in shared)}."
        elif shared and "luster options" not in command.help:
            yield "It takes cluster options too."


def reference():
    parts = [
        "# Reference",
        "<!-- Written by make_reference.py. -->",
        "Underscores may stand for hyphens, and `--flag=value` works. In Python, options are "
        "keywords with underscores.",
        "## Cell options",
        "For `%%distributed` and `cluster.run`.",
        option_table(CELL_OPTIONS),
        "## Cluster options",
        "For `%%distributed`, `%nbdist start`, `nbdist.start`, the panel and `nbdist.toml`.",
        option_table(CLUSTER_OPTIONS),
        "## In a notebook",
        *command_sections(NOTEBOOK),
        "## In a terminal",
        "The exit status is 0, 1 for a failure, or 2 for bad options.",
        *command_sections(TERMINAL),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
