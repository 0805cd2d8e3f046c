"""Generate reference.md from the docstrings of the public names: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from pathlib import Path

from pydantic import BaseModel

import flaxtune as ft

REFERENCE_FILE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# API reference

These are the public names of `import flaxtune as ft`. `python docs/make_reference.py` generates this page
from their docstrings. [Commands and configuration](configuration.md#settings) lists the settings of a run.
"""
NAMES_WITH_MEMBER_ENTRIES = {"Run", "Labels", "Plateau", "Schedule", "curves", "presets"}
NAMES_WITH_HOOKS = {"Task", "Inputs"}


def format_parameters(api_object):
    """Return the parenthesized parameters without annotations, or "" if users never call `api_object`."""
    is_attribute = inspect.ismodule(api_object) or isinstance(api_object, property)
    if is_attribute or api_object in (ft.InputError, ft.Settings, ft.Run):
        return ""
    if inspect.isclass(api_object) and issubclass(api_object, BaseModel):
        fields = [f"{name}={field.default!r}" for name, field in api_object.model_fields.items()]
        return f"({', '.join(fields)})"
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(api_object).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<function \S*?(\w+) at 0x\w+>", r"\1", str(inspect.Signature(parameters)))


def format_paragraph(paragraph):
    """Convert one paragraph of a Google-style docstring to Markdown."""
    heading, _, body = paragraph.partition("\n")
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if heading in ("Args:", "Attributes:"):
        return re.sub(r"^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(body), flags=re.MULTILINE)
    if heading in ("Returns:", "Raises:", "Yields:"):
        return f"**{heading}** {textwrap.dedent(body)}"
    return paragraph


def format_entry(level, name, api_object, include_example):
    """Return the heading, signature and docstring of `api_object`, with its doctest if `include_example`."""
    blocks = [f"{'#' * level} {name}"]
    if parameters := format_parameters(api_object):
        blocks.append(f"`{name}{parameters}`")
    for paragraph in inspect.getdoc(api_object).split("\n\n"):
        if include_example or not paragraph.startswith(">>>"):
            blocks.append(format_paragraph(paragraph))
    return "\n\n".join(blocks) + "\n"


def list_members(parent):
    """Return (name, member) for the public functions, properties and classes that `parent` defines."""
    module_name = parent.__name__ if inspect.ismodule(parent) else parent.__module__
    return [
        (name, member)
        for name, member in vars(parent).items()
        if not name.startswith("_")
        and (isinstance(member, property) or (callable(member) and member.__module__ == module_name))
    ]


def is_final(member):
    """Return whether `member` is marked `typing.final`, and so is not a hook."""
    function = member.fget if isinstance(member, property) else member
    return getattr(function, "__final__", False)


def format_hooks(base_class):
    """Return a list item for each overridable member of `base_class`, with its docstring's summary."""
    lines = [f"### {base_class.__name__} hooks\n"]
    for name, hook in list_members(base_class):
        if is_final(hook):
            continue
        if not hook.__doc__:
            raise ValueError(f"{base_class.__name__}.{name} has no docstring.")
        summary = inspect.getdoc(hook).split("\n\n")[0].replace("\n", " ")
        lines.append(f"- `{name}{format_parameters(hook)}`: {summary}")
    return "\n".join(lines) + "\n"


def find_names_used_in_guides():
    """Return the public names that the other pages' Python samples use, which need no example here."""
    pages = [page for page in REFERENCE_FILE.parent.glob("*.md") if page != REFERENCE_FILE]
    text = "".join(page.read_text() for page in pages)
    samples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return set(re.findall(r"\bft\.(\w+)", "".join(samples)))


def generate_reference():
    """Return the text of reference.md."""
    names_used_in_guides = find_names_used_in_guides()
    entries = [INTRODUCTION]
    for name in sorted(ft.__all__, key=lambda name: (name.lower(), name)):
        api_object = getattr(ft, name)
        include_example = name not in names_used_in_guides
        entries.append(format_entry(2, name, api_object, include_example))
        if name in NAMES_WITH_HOOKS:
            entries.append(format_hooks(api_object))
        if name in NAMES_WITH_MEMBER_ENTRIES:
            for member_name, member in list_members(api_object):
                if member.__doc__:
                    entries.append(format_entry(3, f"{name}.{member_name}", member, include_example))
    return "\n".join(entries)


if __name__ == "__main__":
    REFERENCE_FILE.write_text(generate_reference())
