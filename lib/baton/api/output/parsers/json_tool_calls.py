"""Reading one call's JSON object as it is written."""

import json
import re
from collections.abc import Container, Mapping

from pydantic_core import from_json

from baton.api.input.json_parsing import check_value
from baton.api.output.parsers.formats import BLANKS
from baton.utils.errors import RequestError

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')
_HIGH_HALF = r"\\ud[89ab][0-9a-f]{2}"
_IN_STRING = re.compile(
    rf"{_HIGH_HALF}\\ud[c-f][0-9a-f]{{2}}"
    rf"|(?P<unfinished>(?:{_HIGH_HALF})?(?:\\(?:u[0-9a-f]{{0,3}})?)?\Z)"
    r"|(?P<half>\\ud[89a-f][0-9a-f]{2})"
    r"|(?P<control>\\?[\x00-\x1f])"
    r"|\\?.",
    re.IGNORECASE,
)


class ObjectScanner:
    """Follows JSON's strings and braces, and checks nothing else."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.in_string = False
        self.stray_quote = False  # a string was followed by what cannot follow one, so `in_string` may be wrong
        self._escaped = self._after_string = False

    def take(self, letter: str) -> None:
        if self._after_string and letter not in BLANKS:
            self._after_string = False
            self.stray_quote |= letter not in ",:]}"
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self.in_string, self._after_string = not self.in_string, self.in_string
        elif self.in_string:
            self._escaped = letter == "\\"
        elif letter in "{}":
            self.depth += 1 if letter == "{" else -1


class Arguments(ObjectScanner):
    """What follows their first brace. In strings it escapes control characters, and replaces lone surrogates."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        super().__init__(depth=1)
        self._markers = markers
        self.held = ""  # an escape that cannot be judged yet
        self._passed = ["{"]

    def mend(self, letter: str) -> str:
        """Take the letter, and return what can be passed on."""
        was_in_string, text = self.in_string, letter.translate(self._markers)
        self.take(letter)
        if was_in_string:
            text, self.held = self.held + text, ""
            text = _IN_STRING.sub(self._mended, text)
        self._passed.append(text)
        return text

    def are_json(self) -> bool:
        try:
            from_json("".join(self._passed), allow_inf_nan=False)
        except ValueError:
            return False
        return True

    def _mended(self, found: re.Match[str]) -> str:
        match found.lastgroup:
            case "unfinished":
                self.held += found[0]
                return ""
            case "half":
                return r"\ufffd"
            case "control":
                return json.dumps(found[0])[1:-1]
        return found[0]


class Candidate:
    """What follows an opener, up to where it is known to be a call or not to be."""

    def __init__(self, names: Container[str], markers: Mapping[int, str], needs_arguments: bool) -> None:
        self.scanner = ObjectScanner()
        self.name: str | None = None  # once it is known to be a call
        self.arguments: str | None = None  # if they are complete too. Else their first brace was the last letter.
        self._names, self._markers = names, markers
        self._needs_arguments = needs_arguments
        self._letters: list[str] = []
        self._strings = self._objects = 0

    @property
    def text(self) -> str:
        return "".join(self._letters)

    def take(self, letter: str) -> bool:
        """Return whether that has decided it."""
        scanner = self.scanner
        depth, was_in_string = scanner.depth, scanner.in_string
        self._letters.append(letter)
        if depth == 0 and letter != "{":
            return letter not in BLANKS
        scanner.take(letter)
        if was_in_string and not scanner.in_string:
            self._strings += 1
            return self._strings == 1 and not self.text.endswith(_FIRST_KEYS)
        if scanner.depth > depth:
            self._objects += 1
            if self._objects == 2 and (head := _HEAD.fullmatch(self.text)):
                self.name = head[1] if head[1] in self._names else None
                return True
        if scanner.depth == 0:
            self._read_whole()
        return scanner.depth == 0

    def _read_whole(self) -> None:
        """The arguments may come before the name, be JSON in a string, or be left out."""
        try:
            call = json.loads(self.text.translate(self._markers), strict=False)
            name, _ = call.pop("name", None), call.pop("type", None)
            key = next((key for key in _ARGUMENT_KEYS if key in call), None)
            arguments = call.pop(key) if key else None if self._needs_arguments else {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
            check_value(arguments, "arguments")
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError, RequestError):
            return
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict) and not call:
            self.name, self.arguments = name, text
