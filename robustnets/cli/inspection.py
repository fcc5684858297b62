"""`robustnets inspect FILE...`."""

import json
from pathlib import Path

from robustnets.cli.options import Parser
from robustnets.errors import InputError


def inspect(arguments: list[str]) -> None:
    does = "Describe a checkpoint, the difference between two, or the course of many, and say what looks wrong."
    parser = Parser("robustnets inspect", description=does)
    parser.add_argument("files", nargs="+", metavar="FILE", help="a safetensors or torch.save file, a folder or a glob")
    parser.add_argument("--key", help="which network to take from a file that holds several, such as model_ema")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write a page with plots")
    options = parser.parse_intermixed_args(arguments)
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html takes the page to write, ending in .html, not {options.html}")

    from robustnets.reports import terminal
    from robustnets.reports.inspection import api

    found = api.inspect(options.files, key=options.key)
    if options.html:
        found.save(options.html)
    if options.json:
        print(json.dumps(found.as_json(), indent=1))
        return
    for line in found.about:
        terminal.say(line)
    for table in [found.checkpoint_rows] * (len(found.checkpoints) > 2) + [found.shown_rows]:
        terminal.say()
        terminal.show(table)
    terminal.say()
    for line in found.summary[len(found.about) :]:  # last, where a long table cannot push them off the screen
        terminal.say(line, "yellow" if found.findings else "")
    if options.html:
        terminal.say(f"\nPage: {options.html}")
