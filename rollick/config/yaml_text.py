"""Reads YAML without the surprises of YAML 1.1, where `010` is 8 and `1:30` is 90."""

import logging
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.cyaml import CSafeDumper, CSafeLoader

from policies.errors import UsageError
from rollick.config.types import GROUPED_BY_POINT, Scientific
from rollick.config.validation import is_arguments

DEEPEST = 20
STR, INT, FLOAT, BOOL, NULL = (
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null")
)
SCIENTIFIC = "!scientific"
TEXT_SETTINGS = "out", "start_from", "address", "demos"
SWITCH_WORDS = "on", "off", "yes", "no"
# What YAML reads as text, though it looks like another value, and how to write that value.
NOT_MEANT_AS_TEXT = {
    r"None": "For Python's None, write null",
    r"\([-+.\d\s]+(,.*)?\)": "For a tuple, write {$tuple: [3, 0]}",
    r"[-+]?[\d.]+(,\s*[-+]?[\d.]+)+": "Write a number as 9.81 or 1000, and a list as [9, 81]",
    r"[-+]?inf": "For infinity, write .inf or -.inf",
}

log = logging.getLogger("rollick")


class _Loader(Composer, CSafeLoader):
    """Refuses aliases, deep nesting and repeated keys. It parses in C, for large arguments."""

    def __init__(self, text: str, deepest: int) -> None:
        CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self.depth, self.deepest = 0, deepest

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            raise _refusal("aliases (*name) are not read; write the value out", event)
        if self.depth > self.deepest:
            raise _refusal(f"it nests more than {self.deepest} deep", event)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
        return node


class _Dumper(CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Escapes keep odd spaces and line breaks as they are."""
        return self.represent_scalar(STR, text, style=None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Loader.add_constructor(SCIENTIFIC, lambda _, node: Scientific(node.value.replace("_", "")))
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        FLOAT, re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


class _Refusal(yaml.MarkedYAMLError):
    """A problem that is already in the user's terms."""


def _refusal(problem: str, where: Any) -> _Refusal:
    return _Refusal(problem=problem, problem_mark=where.start_mark)


def _refuse_repeats(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if (key.tag, str(key.value)) in seen:
            raise _refusal(f"`{key.value}` is given twice; keep one", key)
        seen.add((key.tag, str(key.value)))


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def compose(text: str, deepest: int = DEEPEST) -> yaml.Node | None:
    return _Loader(text, deepest).get_single_node()


def parse(
    text: str, where: str, key: str = "", deepest: int = DEEPEST, literal: bool = False
) -> Any:
    """`key` is the setting that `text` is the value of. `literal` keeps to YAML 1.1."""
    try:
        loader = _Loader(text, deepest)
        if (node := loader.get_single_node()) is None:
            return None
        if not literal:
            _retag(loader, node, key.split(".") if key else [], where)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise UsageError(_explained(error, text, where, in_file=not key)) from None
    except yaml.YAMLError:
        raise UsageError(f"{where} is not text that YAML can read. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"{where}: {error}. Put quotes around a value that is text.") from None


def _retag(loader: _Loader, node: yaml.Node, path: list[str], where: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(loader, item, path, where)
    elif isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.style:
                if cause := odd_character(key.value[:1] + key.value[-1:]):
                    raise _refusal(f"{key.value!r} has {cause}", key)
                if key.value.lower() in SWITCH_WORDS or (key.tag == INT and ":" in key.value):
                    key.tag = STR
                _read_as_decimal(key)
            _retag(loader, item, path + str(key.value).split("."), where)
    elif isinstance(node, yaml.ScalarNode) and not node.style and path:
        if node.value != node.value.strip():  # a no-break space, from a web page
            node.value = node.value.strip()
            node.tag = loader.resolve(yaml.ScalarNode, node.value, (True, False))
        if node.tag in (INT, FLOAT) and ":" in node.value:
            node.tag = STR
        if "wrappers" in path[:2] or any(map(is_arguments, path)):
            _retag_argument(node, f"{where}: `{'.'.join(path)}`")
        elif path[-1] in TEXT_SETTINGS and node.tag != NULL:
            node.tag = STR
        elif GROUPED_BY_POINT.fullmatch(node.value):
            node.tag = STR  # the setting's own type knows whether to warn
        else:
            _read_as_decimal(node)


def _read_as_decimal(node: yaml.ScalarNode) -> bool:
    """Takes the leading zeros off an int, and says whether that changed its value."""
    if node.tag != INT or not re.fullmatch(r"[-+]?0[\d_]+", node.value):
        return False
    number = int(node.value.replace("_", ""))
    node.value = str(number)
    return abs(number) > 7


def _retag_argument(node: yaml.ScalarNode, name: str) -> None:
    """An argument has no declared type, so a reading that may surprise is pointed out."""
    written, read = node.value, None
    if _read_as_decimal(node):
        read = node.value
    elif node.tag == BOOL and written.lower() in SWITCH_WORDS:
        read = "true" if written.lower() in ("on", "yes") else "false"
    elif node.tag == FLOAT and re.fullmatch(r"[1-9]\d*\.\d+0", written):
        read = str(float(written))
    elif node.tag == FLOAT and re.fullmatch(r"[^.]+[eE].+|.+[eE]\d+", written):
        node.tag = SCIENTIFIC
    elif node.tag == STR:
        for pattern, advice in NOT_MEANT_AS_TEXT.items():
            if re.fullmatch(pattern, written):
                log.warning("%s is %s, which is read as text. %s.", name, written, advice)
    if read:
        log.warning(
            "%s is %s, which is read as %s. Write that, or put quotes around it if it is text.",
            name,
            written,
            read,
        )


def odd_character(text: str) -> str | None:
    """Names a character that looks like a space, a colon or nothing at all, and is not."""
    for character in text:
        invisible = unicodedata.category(character) in ("Zs", "Cf") and character != " "
        if invisible or character == "\N{FULLWIDTH COLON}":
            name = unicodedata.name(character).lower()
            return f"a {name} (U+{ord(character):04X}). Delete it, or type it again as a plain one"
    return None


def likely_cause(line: str) -> str | None:
    """What is wrong with a line that should be `key: value`."""
    if odd := odd_character(line):
        return f"it has {odd}"
    if re.match(r" *\t", line):
        return "indent with spaces, not tabs"
    if line.startswith("---"):
        return "`---` begins a second document, and a settings file is one. Delete the line"
    if line.startswith("```"):
        return "this marks a block of code in Markdown. Delete the line"
    if re.match(r"\s*[\w.]+\s*=", line):
        return "write `key: value`, with a colon in place of `=`"
    if re.match(r"\s*[\w.]+:\S", line):
        return "put a space after the colon"
    if re.search(r'"[^"]*\\', line):
        return "inside double quotes a backslash begins an escape. Use single quotes"
    return None


def _explained(error: yaml.MarkedYAMLError, text: str, where: str, in_file: bool) -> str:
    problem = str(error.problem)
    if not in_file:
        return f"{where}: {problem}. Put quotes around a value that is text."
    lines, at = [*text.split("\n"), ""], error.problem_mark.line if error.problem_mark else 0
    if isinstance(error, _Refusal | yaml.constructor.ConstructorError):
        return f"{where}, line {at + 1}: {problem}."
    if "maximum nesting" in problem:  # the parser looks ahead, and meets its own limit first
        return f"{where}, line {at + 1}: it nests more than {DEEPEST} deep."
    # The parser often notices a fault only at the next line that is not blank.
    began = error.context_mark.line if error.context_mark else at
    before = next((n for n in reversed(range(min(at, len(lines)))) if lines[n].strip()), at)
    unclosed = re.search("quoted|flow|simple key", str(error.context))
    suspects = [n for n in (began if unclosed else at, at, before) if n < len(lines)]
    number = next((n for n in suspects if likely_cause(lines[n])), suspects[0] if suspects else 0)
    usual = "a bracket or quote that is not closed, a missing colon" if unclosed else "indentation"
    cause = likely_cause(lines[number]) or f"{problem}. Look for {usual}, or text that needs quotes"
    return f"{where}, line {number + 1}: {lines[number].rstrip()[:80]!r}: {cause}."
