"""Parse a database URL or file path, in the forms that libpq and SQLAlchemy accept.

A URL may contain a password, so error messages quote only the parts that cannot.
"""

import itertools
import os
import re
import reprlib
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl

from threadstore.database.postgresql_url import (
    PostgreSQLUrl,
    is_keyword_string,
    parse_keyword_string,
    parse_postgresql_url,
)
from threadstore.errors import InvalidArgument

type DatabaseKind = Literal["sqlite", "postgresql"]

MEMORY_PATH = ":memory:"

_URL_PATTERN = re.compile(r"(?:jdbc:)?(?P<scheme>[A-Za-z][\w.-]+)(?:\+\w+)?:(?P<remainder>/.*)", re.DOTALL)
_MALFORMED_URL_PATTERN = re.compile(r"://|^\s*(sqlite|postgres\w*)(\+\w+)?(:|//)|\b(host|dbname)=")
_SCHEMA_NAME_PATTERN = re.compile(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,62}")
_URL_ADVICE = "Use a file path, sqlite:///chat.db or postgresql://user@host/database."
_IGNORED_SQLITE_OPTIONS = {"check_same_thread", "timeout"}

_memory_database_numbers = itertools.count(1)


class Location(NamedTuple):
    """A parsed database URL."""

    kind: DatabaseKind
    target: str
    """An absolute path, or a URL for asyncpg."""
    name: str
    """Identifies one set of tables. It contains no password, so it is safe to display."""
    schema: str | None = None
    host_rotations: tuple[str, ...] = ()
    """On PostgreSQL, `target` with each of its hosts in first position."""
    connect_timeout: float | None = None
    """The number of seconds to wait for one PostgreSQL host, if the URL sets it."""


def parse_database_url(url: str | os.PathLike[str], schema: str | None = None) -> Location:
    """Return the location of `url`, in the PostgreSQL schema that `schema` or the URL names."""
    location = _parse_url(url)
    if schema is None:
        schema = location.schema
    if schema is None:
        return location
    if location.kind == "sqlite":
        raise InvalidArgument(
            f"schema={reprlib.repr(schema)} is not supported, because SQLite has no schemas. "
            "Use a separate file for each store."
        )
    if location.schema not in (None, schema):
        raise InvalidArgument(f"The URL names the schema {location.schema!r}, but schema= is {schema!r}.")
    if not isinstance(schema, str) or not _SCHEMA_NAME_PATTERN.fullmatch(schema):
        raise InvalidArgument(
            f"schema={reprlib.repr(schema)} is not a valid schema name. Use up to 63 ASCII letters, digits, "
            "_ and -, starting with a letter or _, but not with pg_."
        )
    name = f"{location.name}{'&' if '?' in location.name else '?'}schema={schema}"
    return location._replace(name=name, schema=schema)


def _parse_url(url: str | os.PathLike[str]) -> Location:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise InvalidArgument(f"url must be a string or a path, not {type(text).__name__}. {_URL_ADVICE}")
    if not text.strip() or "\0" in text:
        raise InvalidArgument(f"The database URL is empty or contains a NUL character. {_URL_ADVICE}")
    match = _URL_PATTERN.fullmatch(text.strip()) if isinstance(url, str) else None
    if isinstance(url, str) and is_keyword_string(text):
        return _locate_postgresql(parse_keyword_string(text))
    if match is None:
        # Creating a file named after a mistyped URL would hide the mistake, and could expose a password.
        if isinstance(url, str) and _MALFORMED_URL_PATTERN.search(text):
            raise InvalidArgument(f"The database URL is malformed. {_URL_ADVICE}")
        return _resolve_sqlite_path(text)
    scheme, remainder = match["scheme"].lower(), match["remainder"]
    if scheme in ("sqlite", "sqlite3"):
        return _parse_sqlite_url(remainder)
    if scheme in ("postgres", "postgresql") and remainder.startswith("//"):
        return _locate_postgresql(parse_postgresql_url(remainder))
    prefix = text.strip()[: match.end("scheme") + 2]
    raise InvalidArgument(f"Database URLs that start with {prefix!r} are not supported. {_URL_ADVICE}")


def _parse_sqlite_url(remainder: str) -> Location:
    """Parse the part of a SQLite URL that follows the scheme and its colon."""
    if not remainder.startswith("///") or remainder == "///":
        raise InvalidArgument("A SQLite URL must have three slashes and a path, as in sqlite:///chat.db.")
    path, _, query = remainder[3:].partition("?")
    if {name for name, _ in parse_qsl(query)} - _IGNORED_SQLITE_OPTIONS:
        raise InvalidArgument(f"SQLite URLs take no options, but this URL has {query!r}.")
    return _resolve_sqlite_path(path)


def _resolve_sqlite_path(path: str) -> Location:
    if path == MEMORY_PATH:
        return Location("sqlite", target=MEMORY_PATH, name=f"{MEMORY_PATH}{next(_memory_database_numbers)}")
    absolute_path = os.path.abspath(os.path.expanduser(path))
    return Location("sqlite", target=absolute_path, name=absolute_path)


def _locate_postgresql(url: PostgreSQLUrl) -> Location:
    return Location("postgresql", url.dsns[0], url.name, url.schema, url.dsns, url.connect_timeout)
