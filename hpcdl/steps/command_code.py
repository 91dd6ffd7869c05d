"""Finds the scripts and programs that a command names."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".csh", ".r", ".R", ".jl", ".pl", ".rb", ".m", ".ncl", ".awk", ".lua")
_PROGRAM_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe")
_WRITES_TO = {">", ">>", ">|", "&>", "&>>", "-o", "tee"}
_INTERPRETER = re.compile(r"(ba|z|c|tc)?sh|python[\d.]*|perl|julia|Rscript")
_QUOTES = re.compile(r"""['"\\]|[^\S \t]""")
_TOKEN = re.compile(r"[();<>|&]+|[^\s();<>|&]+")
_OWN_FOLDER = re.compile(r"^\$((OLD)?PWD|\{(OLD)?PWD\})(?=/)")


def command_words(command: str | Sequence[str], setup: str = "") -> list[str]:
    """The words of a command and its setup that may name a script or program. A word may hold references."""
    words = list(_split(setup))
    words += _split(command) if isinstance(command, str) else [w for part in command for w in (part, *_split(part))]
    words = [_OWN_FOLDER.sub(".", re.sub(r"^\$(HOME|\{HOME\})/", "~/", word)) for word in words]
    pairs = list(zip(["", *words], words, strict=False))
    written = {os.path.normpath(word) for before, word in pairs if before in _WRITES_TO}
    folders = [word for before, word in pairs if before in ("cd", "pushd")]
    names = []
    for before, word in pairs:
        if before == "-m":
            names += [f"{word.replace('.', '/')}{ending}" for ending in (".py", "/__main__.py")]
        names += [os.path.join(".", word) if _INTERPRETER.fullmatch(before) and word[:1].isalnum() else word]
        names += [word.rpartition("=")[2]] if "=" in word else []
    # A bare name, as in `make sim`, is not run.
    names = [name for name in names if "/" in name or "$(" in name or name.endswith(SCRIPT_SUFFIXES)]
    names = [name for name in names if os.path.normpath(name) not in written]
    return list(dict.fromkeys([*names, *(os.path.join(folder, name) for folder in folders for name in names)]))


def _split(command: str) -> Iterator[str]:
    hidden = re.sub(r"\$\(([\w.-]+)\)", "\x01\\1\x02", command.replace("\\\n", " "))
    for line in (line for line in hidden.split("\n") if not line.lstrip().startswith("#")):
        if not _QUOTES.search(line):
            yield from (word.replace("\x01", "$(").replace("\x02", ")") for word in _TOKEN.findall(line))
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError:  # a quotation that goes on in the next line
            words = re.findall(r"""[^\s'";&|()]+""", line)
        for word in words:
            # Quoted text may be a command of its own, as in bash -c.
            for part in dict.fromkeys([word, *word.split()]):
                yield part.replace("\x01", "$(").replace("\x02", ")")


def kind_of_code(name: str, base: Path) -> str | None:
    """Whether a file is a `script`, a compiled `program` or neither.

    The system's own programs, in /usr and the like, count as neither, as they belong to the site.
    """
    if "/" not in name and not name.endswith(SCRIPT_SUFFIXES):
        return None
    path = base / os.path.expanduser(name)
    try:
        if not path.is_file():
            return None
        if name.endswith(SCRIPT_SUFFIXES):
            return "script"
        if str(path).startswith(("/bin/", "/usr/", "/sbin/")) and not path.is_relative_to(base):
            return None
        with path.open("rb") as file:
            start = file.read(4)
    except (OSError, ValueError):
        return None
    return "script" if start.startswith(b"#!") else "program" if start in _PROGRAM_MAGIC else None
