"""Writes the API reference in docs/api from the docstrings. `scripts/api` runs it."""

import itertools
import re
import textwrap

import griffe

from tests.docs import public_names
from tests.docs.public_names import PAGES, ROOT, PublicName

FOLDER = ROOT / "docs/api"
NOTICE = "*`scripts/api` generates this page from the docstrings. Edit those, and run it again.*"
WIDTH = 100

Kind = griffe.DocstringSectionKind
# The sections of a docstring that have a title, in the order in which a page shows them.
TITLES = {
    Kind.parameters: "Arguments",
    Kind.other_parameters: "Other arguments",
    Kind.attributes: "Attributes",
    Kind.returns: "Returns",
    Kind.yields: "Yields",
    Kind.raises: "Raises",
    Kind.warns: "Warns",
    Kind.examples: "Example",
}


def page(module: str) -> str:
    """Returns the Markdown of one module's page."""
    names = public_names.names_in(module)
    others = [f"[`{other}`]({file})" for other, file in PAGES.items() if other != module]
    blocks = [NOTICE, f"# {module}", prose(public_names.modules()[module].docstring.value)]
    blocks.append("\n".join(["| Name | Summary |", "|---|---|", *map(table_row, names)]))
    blocks.append(f"The other modules are {', '.join(others[:-1])} and {others[-1]}.")
    shown = set()
    for one in names:
        if one.definition.is_module:
            continue
        blocks += [f"## {one.name}{one.suffix}", *entry(one.definition, one.path)]
        blocks += methods(one.definition, "###", one.suffix.removeprefix(" (class)"))
        for kind in public_names.returned_classes(one.definition):
            if kind.path not in shown:
                shown.add(kind.path)
                source = f"You get it from `{one.name}`, and do not import it."
                blocks += [f"### {kind.name}", f"*{source}*", *entry(kind), *methods(kind, "####")]
    return "\n\n".join(filter(None, blocks)) + "\n"


def table_row(one: PublicName) -> str:
    anchor = re.sub(r"[^\w -]", "", one.name + one.suffix).lower().replace(" ", "-")
    target = PAGES[one.path] if one.definition.is_module else f"#{anchor}"
    summary = public_names.summary_of(one.definition).replace("|", r"\|")
    return f"| [`{one.name}`]({target}){one.suffix} | {summary} |"


def methods(kind: griffe.Object, level: str, suffix: str = "") -> list[str]:
    blocks = []
    for member in public_names.members_of(kind):
        if member.is_function:
            name = f"{kind.name}.{member.name}"
            heading = f"`{name}`" if "__" in name else name  # Or Markdown would make it bold.
            blocks += [f"{level} {heading}{suffix}", *entry(member, name)]
    return blocks


def entry(definition: griffe.Object, name: str | None = None) -> list[str]:
    """Returns the blocks that describe a class or a function. With a name, a signature is first."""
    blocks = [f"```py\n{signature(definition, name)}\n```"] if name else []
    titled = {kind: [] for kind in TITLES}
    for section in public_names.sections_of(definition):
        if section.kind is Kind.text:
            blocks.append(prose(section.value))
        elif section.kind is Kind.admonition and section.title == "Example":
            titled[Kind.examples].append(prose(section.value.description))
        elif section.kind is Kind.admonition:  # Any other line with a colon, and an indented block.
            blocks += [f"{section.title}:", prose(section.value.description)]
        elif section.kind is Kind.examples:
            titled[Kind.examples].append(prose("\n\n".join(text for _, text in section.value)))
        elif section.kind in (Kind.returns, Kind.yields):
            # Griffe reads a first word with a colon as the name of the result.
            texts = [filter(None, (item.name, item.description)) for item in section.value]
            titled[section.kind] += [prose(": ".join(text)) for text in texts]
        elif section.kind in (Kind.raises, Kind.warns):
            titled[section.kind] += [bullet(it.annotation, it.description) for it in section.value]
        else:
            titled[section.kind] += [bullet(it.name, it.description) for it in section.value]
    for member in public_names.members_of(definition):
        if member.is_attribute:
            titled[Kind.attributes].append(bullet(member.name, member.docstring.value))
    for kind, items in titled.items():
        if items:
            # An item of several paragraphs needs a blank line after it.
            body = "".join(item + ("\n\n" if "\n\n" in item else "\n") for item in items)
            blocks += [f"**{TITLES[kind]}**", body.rstrip()]
    return blocks


def signature(definition: griffe.Object, name: str) -> str:
    """Returns how to call a function or a class: the parameters and defaults, without types."""
    if public_names.is_error(definition):
        return f"class {name}({', '.join(map(str, definition.bases))})"
    name = f"class {name}" if definition.is_class else name
    if not public_names.is_called(definition):
        return name
    kinds, parts = griffe.ParameterKind, []
    for one in public_names.parameters_of(definition):
        if one.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(one.kind):
            parts.append(stars + one.name)
        else:
            parts.append(one.name if one.default is None else f"{one.name}={default(one.default)}")
    line = f"{name}({', '.join(parts)})"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), ")"])


def default(expression: griffe.Expr | str) -> str:
    """Returns a default as source code. A constant of ours is replaced by its value."""
    while (constant := public_names.named_by(expression)) and constant.is_attribute:
        expression = constant.value
    return str(expression).replace("'", '"')


def bullet(name: object, description: str) -> str:
    # MkDocs needs four spaces before an item's later paragraphs.
    return f"- `{name}`: {textwrap.indent(prose(description), '    ').lstrip()}"


def prose(text: str) -> str:
    """Returns docstring text as Markdown, with its doctest lines in `pycon` blocks."""
    # MkDocs needs a blank line before a list or a table, and so does a code block.
    text = re.sub(r"(?m)^([^-|\s].*:)\n(?=- |\| |1\. |>>> )", r"\1\n\n", text.strip())
    blocks = []
    for is_code, group in itertools.groupby(text.split("\n\n"), lambda one: one[:4] == ">>> "):
        block = "\n\n".join(group)
        if is_code:
            block = re.sub(r" *# doctest: .*|<BLANKLINE>", "", block)
        blocks.append(f"```pycon\n{block}\n```" if is_code else block)
    return "\n\n".join(blocks)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for module, file in PAGES.items():
        (FOLDER / file).write_text(page(module), encoding="utf-8")
