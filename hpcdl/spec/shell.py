"""Puts references into a bash script so that each value is one word and stays text.

A value never enters the script. It travels in an environment variable, and the reference becomes that variable,
quoted to suit the place where it stands.
"""

import re
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from hpcdl.spec.references import REFERENCE, BadReference, Lookup
from hpcdl.spec.scalars import as_text

DATA_VARIABLE = "HPCDL_DATA"
"""`$(self.data)`, which can differ from node to node and so is set where the command starts."""

_EXPANSIONS = {
    "code": '"${%s}"',
    "backticks": '"${%s}"',
    "double": "${%s}",
    "heredoc": "${%s}",
    "arithmetic": "${%s}",
    "single": "'\"${%s}\"'",
    "ansi": "'\"${%s}\"$'",
}
_SUBSTITUTIONS = {"$((": "arithmetic", "$(": "code", "`": "backticks"}
_IN_CODE = {**_SUBSTITUTIONS, "((": "arithmetic", "(": "code", "$'": "ansi", "'": "single", '"': "double"}
_OPENERS = {
    "code": _IN_CODE,
    "backticks": _IN_CODE,
    "double": _SUBSTITUTIONS,
    "heredoc": _SUBSTITUTIONS,
    "arithmetic": {**_SUBSTITUTIONS, "(": "arithmetic"},
}
_CLOSERS = {"$((": "))", "((": "))", "$(": ")", "(": ")", "`": "`", "$'": "'", "'": "'", '"': '"'}
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|<>()'"\\])+)""")
_PLAIN = re.compile(r"(?:(?!case|esac)[\w ./=,:+>-])+")
_CASE = re.compile(r"case\s[^\n;]*?\sin\s")
_COMPARISON = r"\s+-(eq|ne|lt|le|gt|ge)\s+"
_BEFORE_ARITHMETIC = re.compile(
    r"(\$\{[#!]?\w+\[[^\]]*"  # an index
    r"|\$\{[\w@*]+(\[[^\]]*\])?:(?![-=?+])[^}]*"  # a substring's offset or length
    r"|\$\[[^\]]*"
    r"|(^|[;&|])\s*let\s[^;&|]*)$"
)


@dataclass
class Script:
    """A bash script in which each reference has become a variable."""

    text: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    """Reference name → the variable that carries it."""
    numbers: set[str] = field(default_factory=set)
    """References in places such as `$(( ))`, where bash would run text as an expression."""

    def environment(self, lookup: Lookup) -> dict[str, str]:
        return {variable: self.word(name, lookup) for name, variable in self.variables.items() if name != "self.data"}

    def word(self, name: str, lookup: Lookup) -> str:
        value = lookup(name)
        text = as_text(value)
        if value is None:
            raise BadReference(f'$({name}) has no value; write "" for empty text')
        if "\0" in text:
            raise BadReference(f"$({name}) holds a NUL character, which no command can take")
        if name in self.numbers and not re.fullmatch(r"-?(0|[1-9][0-9]*)", text):
            raise BadReference(f"$({name}) stands in shell arithmetic, so it must be a whole number, not {text!r}")
        return text

    def variable(self, name: str) -> str:
        # Named after the reference, so that a function from `setup` and the command that calls it agree.
        own = f"HPCDL_{re.sub('[^A-Za-z0-9]', '_', name)}_{zlib.crc32(name.encode()):08x}"
        return self.variables.setdefault(name, DATA_VARIABLE if name == "self.data" else own)


def compile_script(command: str | Sequence[str]) -> Script:
    """Turns the references in a shell command, or in a list of arguments, into variables."""
    if isinstance(command, str):
        return _compile_text(command)
    script = Script()
    script.text = "exec -- " + " ".join(_quote_argument(argument, script) for argument in command)
    return script


@cache
def _compile_text(command: str) -> Script:
    script = Script()
    script.text = _Rewriter(command, "code", script).rewrite()
    return script


def _quote_argument(argument: str, script: Script) -> str:
    parts = enumerate(REFERENCE.split(argument))
    quoted = (_EXPANSIONS["code"] % script.variable(part) if odd % 2 else shlex.quote(part) for odd, part in parts)
    return "".join(quoted)


class _Rewriter:
    """Follows bash's quoting just far enough to know what surrounds each reference."""

    def __init__(self, source: str, context: str, script: Script) -> None:
        self.source, self.script, self.at = source, script, 0
        self._may_evaluate = any(sign in source for sign in ("[", "${", "let"))
        self.stack = [(context, "")]
        self.output: list[str] = []
        self.heredocs: list[tuple[re.Match[str], int]] = []

    def rewrite(self) -> str:
        while self.at < len(self.source):
            self._advance(*self.stack[-1])
        return "".join(self.output)

    def _sees(self, text: str) -> bool:
        return self.source.startswith(text, self.at)

    def _starts_word(self) -> bool:
        return self.at == 0 or self.source[self.at - 1] in " \t\n;&|("

    def _is_evaluated(self, reference: re.Match[str]) -> bool:
        """Whether bash takes the text here as arithmetic, though it is not in (( ))."""
        if not self._may_evaluate:
            return False
        line_start = self.source.rfind("\n", 0, self.at) + 1
        before = REFERENCE.sub("x", self.source[max(line_start, self.at - 500) : self.at])
        after = self.source[reference.end() : reference.end() + 20]
        in_test = before.rfind("[[") > before.rfind("]]")
        is_compared = re.search(rf'{_COMPARISON}"?$', before) or re.match(rf'"?{_COMPARISON}', after)
        is_assigned_index = re.search(r"\w\[$", before) and after.startswith("]=")
        return bool(_BEFORE_ARITHMETIC.search(before) or is_assigned_index or (in_test and is_compared))

    def _copy(self, length: int) -> None:
        self.output.append(self.source[self.at : self.at + length])
        self.at += length

    def _advance(self, context: str, closer: str) -> None:
        if plain := _PLAIN.match(self.source, self.at):
            self._copy(len(plain[0]))
        elif reference := REFERENCE.match(self.source, self.at):
            self.output.append(_EXPANSIONS[context] % self.script.variable(reference[1]))
            if context == "arithmetic" or self._is_evaluated(reference):
                self.script.numbers.add(reference[1])
            self.at = reference.end()
        elif self._sees("\\") and context != "single":
            self._copy(2)
        elif closer and self._sees(closer) and (closer != "esac" or self._starts_word()):
            self.stack.pop()
            self._copy(len(closer))
        elif opener := next(filter(self._sees, _OPENERS.get(context, ())), None):
            self.stack.append((_OPENERS[context][opener], _CLOSERS[opener]))
            self._copy(len(opener))
        elif context == "code":
            self._advance_in_code()
        else:
            self._copy(1)

    def _advance_in_code(self) -> None:
        if self._sees("#") and self._starts_word():
            self._copy(len(self.source[self.at :].partition("\n")[0]))
        elif _CASE.match(self.source, self.at) and self._starts_word():
            self.stack.append(("code", "esac"))  # its patterns end in a parenthesis that closes nothing
            self._copy(len("case"))
        elif self._sees("<<<"):
            self._copy(3)
        elif heredoc := _HEREDOC.match(self.source, self.at):
            self.heredocs.append((heredoc, len(self.output)))
            self._copy(len(heredoc[0]))
        elif self._sees("\n"):
            self._copy(1)
            while self.heredocs:
                self._heredoc(*self.heredocs.pop(0))
        else:
            self._copy(1)

    def _heredoc(self, opening: re.Match[str], opening_index: int) -> None:
        delimiter = "".join(shlex.split(opening[2]))
        tabs = "\t*" if opening[1] else ""
        closing = re.compile(rf"^{tabs}{re.escape(delimiter)}$|\Z", re.MULTILINE).search(self.source, self.at)
        assert closing
        body, last_line = self.source[self.at : closing.start()], closing[0]
        self.at = closing.end()
        if delimiter == opening[2]:
            body = _Rewriter(body, "heredoc", self.script).rewrite()
        elif REFERENCE.search(body):
            # A quoted here-document expands nothing, so it becomes an unquoted one with all else escaped.
            body = "".join(
                _EXPANSIONS["heredoc"] % self.script.variable(part) if odd % 2 else re.sub(r"([\\$`])", r"\\\1", part)
                for odd, part in enumerate(REFERENCE.split(body))
            )
            last_line = "HPCDL_END_OF_TEXT"
            self.output[opening_index] = f"<<{opening[1]}{last_line}"
        self.output += [body, last_line]
