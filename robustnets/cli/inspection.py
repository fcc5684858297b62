"""`robustnets inspect FILE [FILE]`."""

import json
from pathlib import Path

from robustnets.cli.options import Parser
from robustnets.errors import InputError


def inspect(arguments: list[str]) -> None:
    parser = Parser("robustnets inspect", description="Describe a checkpoint, or the difference between two.")
    parser.add_argument("file", type=Path, help="a safetensors or torch.save file, or a Hugging Face folder")
    parser.add_argument("other", type=Path, nargs="?", help="a second checkpoint, to compare with the first")
    parser.add_argument("--key", help="which network to take from a file that holds several, such as model_ema")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write a page with plots")
    options = parser.parse_intermixed_args(arguments)
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--html takes the page to write, ending in .html, not {options.html}")

    from robustnets.reports import inspection, terminal
    from robustnets.storage.atomic import write_atomic

    found = inspection.inspect(options.file, options.other, key=options.key)
    if options.html:
        write_atomic(options.html.expanduser(), found.page().encode())
    if options.json:
        print(json.dumps(found.as_json(), indent=1))
        return
    for line in found.summary:
        terminal.say(line)
    terminal.say()
    terminal.show(found.shown_rows)
    if options.html:
        terminal.say(f"\nPage: {options.html}")
