"""The manual as the tests read it: its pages, their blocks, and the commands that those show.

A block of `sh` is commands, and a block of `text` right below it has parts of what they print.
In a block of `console`, each command follows `$ `, above lines that it prints. There `...` stands
for anything. A comment such as `# prints hi, exits 3` is checked too.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
SHELLS = ("sh", "console")

_HERE_DOCUMENT = r".*<<'(?P<end>\w+)'\n(?:.*\n)*?(?P=end)\n"
_COMMAND = rf"{_HERE_DOCUMENT}|(?:.*\\\n)*.+\n"


@dataclass(frozen=True)
class Block:
    section: str
    """As in a link: `jobs.md#pytorch`."""
    language: str
    text: str
    output: str
    """The block of `text` right below it."""


@dataclass(eq=False)
class Command:
    block: Block = field(repr=False)
    text: str
    lines: list[str] = field(default_factory=list)
    """Whole lines that the page says it prints, in their order."""
    exit_code: int = 0
    is_last: bool = False
    """Of its block."""

    def __contains__(self, text: str) -> bool:
        return text in self.text


class Page:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.anchors, self.blocks, self.links, self.spans = [], [], [], []
        tokens = MarkdownIt().enable("table").parse(path.read_text())
        for token, following in zip(tokens, [*tokens[1:], None], strict=True):
            if token.type == "heading_open":
                self.anchors.append(re.sub(r"[^\w -]", "", following.content.lower()))
                self.anchors[-1] = self.anchors[-1].replace(" ", "-")
            elif token.type in ("fence", "code_block"):
                # An indented block names no language, and must not slip by for that.
                language = token.info if token.type == "fence" else "sh"
                output = following.content if following and following.info == "text" else ""
                section = f"{self.name}#{self.anchors[-1]}"
                self.blocks.append(Block(section, language, token.content, output))
            for child in token.children or ():
                if target := child.attrs.get("href") or child.attrs.get("src"):
                    self.links.append(target)
                elif child.type == "code_inline":
                    self.spans.append(child.content)


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


def blocks_in(place: str, *languages: str) -> list[Block]:
    """`place` is a section, without its subsections, or the name of a page."""
    return [
        block
        for page in PAGES
        for block in page.blocks
        if place in (page.name, block.section) and block.language in languages
    ]


def commands_in(place: str) -> list[Command]:
    return [command for block in blocks_in(place, *SHELLS) for command in _commands_of(block)]


def settings_in(place: str) -> dict:
    """What its first block of YAML holds."""
    return YAML(typ="safe").load(blocks_in(place, "yaml")[0].text)


def _commands_of(block: Block) -> list[Command]:
    if block.language == "console":
        shown = re.finditer(
            rf"^\$ (?P<text>{_COMMAND})(?P<lines>(?:(?!\$ ).*\n)*)", block.text, re.M
        )
    else:
        shown = re.finditer(rf"(?P<text>{_COMMAND})(?P<lines>)", block.text)
    commands = []
    for each in shown:
        text, comment = each["text"].strip(), ""
        if found := re.fullmatch(r"(.*\S) +# (.*)", text):
            text, comment = found.groups()
        command = Command(block, text, each["lines"].splitlines())
        if promised := re.fullmatch(r"prints (.+), exits (\d+)", comment):
            command.lines, command.exit_code = [promised[1]], int(promised[2])
        commands.append(command)
    commands[-1].is_last = True
    return commands
