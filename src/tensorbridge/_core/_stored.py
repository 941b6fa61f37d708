"""Reading and writing the versioned JSON files that users keep."""

from __future__ import annotations

import json
import os
import reprlib
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from ._errors import InvalidArgumentError

PathLike = str | os.PathLike[str]
_Record = TypeVar("_Record")
_LARGEST = 2**64  # beyond any count, size, time or thread number


def check_writable(path: PathLike) -> Path:
    """Fail now, before the work whose results would be lost. An existing file is left as it is."""
    target = Path(path).absolute()
    existed = os.path.lexists(target)
    try:
        target.open("a").close()
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write {path}: {error.strerror}. Choose a file in a folder that exists and that you may write to."
        ) from None
    if not existed:
        target.unlink()
    return target


def dump(kind: str, version: int, body: dict[str, Any]) -> str:
    return json.dumps({"format": f"tensorbridge.{kind}", "version": version, **body}, indent=1) + "\n"


def write(path: PathLike, text: str) -> None:
    check_writable(path).write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def damaged(path: PathLike, why: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot read {path}: {why}. Check the path, or save the file again.")


def read(path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())  # from bytes, so a byte order mark or UTF-16 is fine
    except OSError as error:
        raise damaged(path, str(error.strerror)) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != f"tensorbridge.{kind}":
        raise damaged(path, f"it is not a tensorbridge {kind} file")
    version = document.get("version")
    if type(version) is not int or not 1 <= version < _LARGEST:
        raise damaged(path, f"its version is {reprlib.repr(version)}")
    if version > newest:
        raise InvalidArgumentError(
            f"cannot read {path}: its format version is {version}, and this release knows up to {newest}. "
            "Upgrade tensorbridge."
        )
    return document


def _matches(value: object, annotation: Any) -> bool:
    if isinstance(annotation, types.UnionType):
        return any(_matches(value, member) for member in typing.get_args(annotation))
    if annotation in (int, float):
        return type(value) in (int, annotation) and 0 <= value < _LARGEST  # type: ignore[operator]
    return type(value) is annotation


def field(path: PathLike, document: dict[str, Any], name: str, annotation: Any, where: str = "") -> Any:
    value = document.get(name)
    if not _matches(value, annotation):
        raise damaged(
            path, f"{where}{name} is {reprlib.repr(value)}" if name in document else f"{where}{name} is missing"
        )
    return value


def rows(path: PathLike, document: dict[str, Any], name: str) -> list[dict[str, Any]]:
    found = field(path, document, name, list)
    for n, row in enumerate(found):
        if not isinstance(row, dict):
            raise damaged(path, f"{name}[{n}] is {reprlib.repr(row)}")
    return found


def records(
    path: PathLike, document: dict[str, Any], name: str, kind: type[_Record], without: tuple[str, ...] = ()
) -> list[_Record]:
    """The list `name` as instances of `kind`, with each field checked against its annotation."""
    annotations = {key: hint for key, hint in typing.get_type_hints(kind).items() if key not in without}
    return [
        kind(**{key: field(path, row, key, hint, f"{name}[{n}].") for key, hint in annotations.items()})
        for n, row in enumerate(rows(path, document, name))
    ]
