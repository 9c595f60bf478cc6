"""Reads YAML without the surprises of YAML 1.1, where `010` is 8 and `1:30` is 90."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.cyaml import CSafeDumper, CSafeLoader

from policies.errors import UsageError
from rollick.config import scalars
from rollick.config.nested import is_arguments
from rollick.config.types import GROUPED_BY_POINT

DEEPEST = 20
MOST_VALUES = 20_000
TRAINER_FILE = re.compile(r"^(behaviors|default_settings) *:", re.MULTILINE)
STR, INT, FLOAT, DATE, NULL = (
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "timestamp", "null")
)
WRITTEN = "!written"
TEXT_SETTINGS = "out", "start_from", "address", "demos"


class _Loader(Composer, CSafeLoader):
    """Refuses deep nesting and repeated keys, and aliases but in an ML-Agents trainer file.

    It parses in C, for large arguments.
    """

    def __init__(self, text: str, deepest: int) -> None:
        CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self.depth, self.deepest = 0, deepest
        self._takes_aliases = bool(TRAINER_FILE.search(text))
        self._values = 0  # with those that aliases stand for
        self._sizes: dict[str, int] = {}  # by anchor

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        event: Any = self.peek_event()
        before = self._values
        self._values += self._size_of(event) if isinstance(event, yaml.AliasEvent) else 1
        if self.depth > self.deepest:
            raise _refusal(f"it nests more than {self.deepest} deep", event)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if event.anchor:
            self._sizes[event.anchor] = self._values - before
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
        return node

    def _size_of(self, alias: Any) -> int:
        if not self._takes_aliases:
            raise _refusal("aliases (*name) are not read; write the value out", alias)
        if alias.anchor not in self._sizes:
            raise _refusal(f"no whole value before it is marked &{alias.anchor}", alias)
        if self._values + self._sizes[alias.anchor] > MOST_VALUES:
            raise _refusal(f"its aliases make it over {MOST_VALUES:,} values", alias)
        return self._sizes[alias.anchor]


class _Dumper(CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Escapes keep odd spaces and line breaks as they are."""
        is_plain = text.isprintable() and not scalars.LOOKS_LIKE_A_VALUE.fullmatch(text)
        return self.represent_scalar(STR, text, style=None if is_plain else '"')

    def represent_written(self, value: scalars.Written) -> yaml.ScalarNode:
        if value.without_quotes is not None:
            return self.represent_scalar(STR, value.text, style='"')
        tag = self.resolve(yaml.ScalarNode, value.text, (True, False))
        return self.represent_scalar(tag, value.text)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(scalars.Written, _Dumper.represent_written)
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


def line_of(key: str, text: str, deepest: int) -> int | None:
    """The first line that gives the dotted `key`."""
    try:
        root = _Loader(text, deepest).get_single_node()
    except yaml.YAMLError:  # a run's file that is cut short
        return None
    return next((line for found, line in _lines(root) if found == key), None)


def _lines(node: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{key.value}", key.start_mark.line + 1
        yield from _lines(value, f"{prefix}{key.value}.")


def parse(
    text: str, where: str, key: str = "", deepest: int = DEEPEST, literal: bool = False
) -> Any:
    """`key` is the setting that `text` is the value of. `literal` keeps to YAML 1.1."""
    try:
        loader = _Loader(text, deepest)
        if (node := loader.get_single_node()) is None:
            return None
        if not literal:
            _retag(loader, node, key.split(".") if key else [])
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise UsageError(_explained(error, text, where, in_file=not key)) from None
    except yaml.YAMLError:
        raise UsageError(f"{where} is not text that YAML can read. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"{where}: {error}. Put quotes around a value that is text.") from None


def _retag(loader: _Loader, node: yaml.Node, path: list[str]) -> None:
    is_argument = any(name in ("wrappers", "losses") or is_arguments(name) for name in path)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(loader, item, path)
    elif isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.style:
                if cause := odd_character(key.value[:1] + key.value[-1:]):
                    raise _refusal(f"{key.value!r} has {cause}", key)
                if key.value.lower() in scalars.SWITCHES or (key.tag == INT and ":" in key.value):
                    key.tag = STR
                _read_as_decimal(key)
            _retag(loader, item, path + str(key.value).split("."))
    elif isinstance(node, yaml.ScalarNode) and node.style and is_argument and node.tag == STR:
        if re.fullmatch(r"(?i)-?\d+(\.\d+)?(e[-+]?\d+)?|true|false", node.value):
            node.tag = WRITTEN
    elif isinstance(node, yaml.ScalarNode) and not node.style and path:
        if node.value != node.value.strip():  # a no-break space, from a web page
            node.value = node.value.strip()
            node.tag = _plain_tag(loader, node.value)
        if node.tag in (INT, FLOAT) and ":" in node.value:
            node.tag = STR
        if is_argument:
            node.tag = WRITTEN if _is_open(node) else node.tag
        elif path[-1] in TEXT_SETTINGS and node.tag != NULL:
            node.tag = STR
        elif GROUPED_BY_POINT.fullmatch(node.value):
            node.tag = STR  # the setting's own type knows whether that is ambiguous
        else:
            _read_as_decimal(node)


def _read_as_decimal(node: yaml.ScalarNode) -> None:
    if node.tag == INT and scalars.LEADING_ZERO.fullmatch(node.value):
        node.value = str(int(node.value.replace("_", "")))


def _is_open(node: yaml.ScalarNode) -> bool:
    """Whether an argument's meaning depends on its parameter. `true` and `null` have only one."""
    if node.tag == STR:
        return bool(scalars.LOOKS_LIKE_A_VALUE.fullmatch(node.value))
    return node.tag in (INT, FLOAT, DATE) or node.value.lower() in scalars.SWITCHES


def _plain_tag(loader: _Loader, text: str) -> str:
    return loader.resolve(yaml.ScalarNode, text, (True, False))


def _written(loader: _Loader, node: yaml.ScalarNode) -> scalars.Written:
    usual = yaml.ScalarNode(_plain_tag(loader, node.value), node.value)
    _read_as_decimal(usual)
    value = scalars.written(node.value, loader.yaml_constructors[usual.tag](loader, usual))
    if not node.style:
        return value
    quoted = scalars.written(node.value, node.value)
    quoted.without_quotes = value
    return quoted


_Loader.add_constructor(WRITTEN, _written)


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
