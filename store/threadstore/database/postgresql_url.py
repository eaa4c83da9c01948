"""Translate a PostgreSQL URL or keyword string, as hosts and other clients write it, into asyncpg's form.

asyncpg sends every option that it does not know to the server as a setting. So the options of other clients
are translated or removed here, and the server rejects a misspelled one by name. An option's value may be a
secret, so errors quote only the values that cannot be.
"""

import os
import re
import ssl
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from threadstore.errors import InvalidArgument

type _Options = dict[str, str]

# Each of these tunes a client's own pool, cache, socket or protocol.
_IGNORED_OPTIONS = frozenset(
    option.lower()
    for options in (
        # libpq
        "client_encoding gssdelegation gssencmode keepalives keepalives_count",
        "keepalives_idle keepalives_interval load_balance_hosts max_protocol_version min_protocol_version",
        "sslcompression sslcertmode sslkeylogfile sslsni tcp_user_timeout",
        # Prisma, and Supabase's tags for its integrations
        "connection_limit max_connection_lifetime max_idle_connection_lifetime pgbouncer pool_timeout",
        "socket_timeout statement_cache_size supa workaround pool_mode",
        # SQLAlchemy, asyncpg and psycopg
        "async_fallback command_timeout max_cacheable_statement_size max_cached_statement_lifetime",
        "max_overflow pool_pre_ping pool_recycle pool_size prepare_threshold prepared_statement_cache_size",
        "timeout",
        # node-postgres, postgres.js, pgx and Rails
        "uselibpqcompat query_timeout idle_timeout max max_lifetime prepare default_query_exec_mode",
        "statement_cache_capacity description_cache_capacity pool_health_check_period",
        "pool_max_conn_idle_time pool_max_conn_lifetime pool_max_conns pool_min_conns pool encoding",
        "prepared_statements reconnect",
        # JDBC
        "assumeMinServerVersion autosave binaryTransfer cancelSignalTimeout",
        "defaultRowFetchSize hostRecheckSeconds loadBalanceHosts loggerLevel loginTimeout preferQueryMode",
        "preparedStatementCacheQueries preparedStatementCacheSizeMiB prepareThreshold reWriteBatchedInserts",
        "socketTimeout sslfactory stringtype tcpKeepAlive tcpNoDelay",
    )
    for option in options.split()
)
# Ignoring one of these would drop a security requirement, or select another kind of connection.
_UNSUPPORTED_OPTIONS = (
    *("oauth_client_id", "oauth_client_secret", "oauth_issuer", "oauth_scope", "replication", "require_auth"),
    *("requirepeer", "scram_client_key", "scram_server_key", "sslcrldir", "sslidentity"),
)
_UNSUPPORTED_VALUES = {"gssencmode": "require", "sslcertmode": "require"}
_VERIFYING_MODES = ("verify-ca", "verify-full")
_ALIASES = {
    "applicationname": "application_name",
    "channelbinding": "channel_binding",
    "connecttimeout": "connect_timeout",
    "currentschema": "schema",
    "sslnegotiation": "sslnegotiation",
    "sslmode": "sslmode",
    "ssl": "sslmode",
    "requiressl": "sslmode",
    "targetservertype": "target_session_attrs",
}
_VALUE_ALIASES = {
    "sslmode": {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "prefer"},
    "target_session_attrs": {
        "master": "primary",
        "preferprimary": "primary",
        "secondary": "standby",
        "slave": "standby",
        "prefersecondary": "prefer-standby",
        "preferslave": "prefer-standby",
    },
}
# The options that determine which tables a URL refers to. None of them is a secret.
_IDENTIFYING_OPTIONS = ("host", "port", "dbname", "database", "service", "search_path", "options")

_KEYWORD_PATTERN = re.compile(
    r"\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)*))(?:\s+|$)", re.DOTALL
)
_KEYWORD_STRING_PATTERN = re.compile(
    r"\s*(?=\w+\s*=)(?:.*\s)?(?:host|hostaddr|dbname|service)\s*=", re.DOTALL
)


class PostgreSQLUrl(NamedTuple):
    dsns: tuple[str, ...]
    """One URL for asyncpg per host, which lists that host first and the others after it."""
    name: str
    """The URL without credentials, and without the options that do not select tables."""
    schema: str | None
    connect_timeout: float | None


def is_keyword_string(text: str) -> bool:
    """Return True if `text` has libpq's form `host=localhost dbname=chat`."""
    return _KEYWORD_STRING_PATTERN.match(text) is not None


def parse_keyword_string(text: str) -> PostgreSQLUrl:
    pairs, offset = [], 0
    while offset < len(text):
        if (match := _KEYWORD_PATTERN.match(text, offset)) is None:
            raise InvalidArgument(
                f"The PostgreSQL connection string is malformed at offset {offset}. "
                "Write keyword=value pairs, with single quotes around a value that contains a space."
            )
        if value := re.sub(r"\\(.)", r"\1", match[2] or match[3] or "", flags=re.DOTALL):
            pairs.append((match[1], value))
        offset = match.end()
    return _build_url("", "", "", pairs)


def parse_postgresql_url(remainder: str) -> PostgreSQLUrl:
    """Parse the part of a URL that follows the scheme and its colon."""
    authority = re.split(r"[/?#]", remainder.removeprefix("//"), maxsplit=1)[0]
    credentials, separator, hosts = authority.rpartition("@")
    # The authority is left out, because urlsplit rejects a list of IPv6 hosts.
    parts = urlsplit(f"postgresql://host{remainder.removeprefix(f'//{authority}')}")
    ports = re.findall(r":([^,]*)", re.sub(r"\[.*?\]", "", hosts))
    if (
        re.search(r"[@\[\]]", credentials)
        or "@" in (parts.path or parts.query) + parts.fragment
        or not all(port.isascii() and port.isdigit() and int(port) < 2**16 for port in ports)
    ):
        raise InvalidArgument(
            "The PostgreSQL URL has an invalid host or port. If its password contains @, /, ?, # or "
            "brackets, percent-encode them."
        )
    return _build_url(credentials + separator, hosts, parts.path, parse_qsl(parts.query))


def _build_url(credentials: str, hosts: str, path: str, pairs: Sequence[tuple[str, str]]) -> PostgreSQLUrl:
    options = _translate_options(pairs)
    schema, connect_timeout = options.pop("schema", None), _parse_timeout(options.pop("connect_timeout", "0"))
    identifying_options = {name: value for name, value in options.items() if name in _IDENTIFYING_OPTIONS}
    name = f"postgresql://{hosts}{path}?{urlencode(identifying_options, safe='/,:')}".removesuffix("?")
    addresses = _pop_addresses(options, hosts)
    if len(addresses) > 1:
        options.setdefault("target_session_attrs", "read-write")
    dsns = []
    for index in range(len(addresses) or 1):
        host_option = {"host": ",".join(addresses[index:] + addresses[:index])} if addresses else {}
        query = urlencode(options | host_option, quote_via=quote)
        dsns.append(f"postgresql://{credentials}{'' if addresses else hosts}{path}?{query}".removesuffix("?"))
    return PostgreSQLUrl(tuple(dsns), name, schema, connect_timeout)


def _translate_options(pairs: Sequence[tuple[str, str]]) -> _Options:
    options: _Options = {}
    for given_name, value in pairs:
        lowercase_name = given_name.lower()
        if lowercase_name in _UNSUPPORTED_OPTIONS or _UNSUPPORTED_VALUES.get(lowercase_name) == value:
            raise InvalidArgument(
                f"The PostgreSQL URL has the option {given_name}, which asyncpg cannot apply. Remove it."
            )
        if lowercase_name in _IGNORED_OPTIONS:
            continue
        name = _ALIASES.get(lowercase_name, given_name)
        value = _VALUE_ALIASES.get(name, {}).get(value.lower(), value)
        if name == "sslmode" != lowercase_name:  # `ssl=true` must not weaken `sslmode=verify-full`.
            options.setdefault(name, value)
        elif name in ("host", "port") and name in options:  # SQLAlchemy repeats the option for each host.
            options[name] += f",{value}"
        else:
            options[name] = value
    if fallback_name := options.pop("fallback_application_name", None):
        options.setdefault("application_name", fallback_name)
    _translate_tls_options(options)
    # With verify-full, the certificate must match the name in `host`, so that name is resolved instead.
    address = options.pop("hostaddr", None)
    if address and options.get("sslmode") != "verify-full":
        options["host"] = address
    return options


def _translate_tls_options(options: _Options) -> None:
    channel_binding = options.pop("channel_binding", "prefer")
    if channel_binding not in ("disable", "prefer", "require"):
        raise InvalidArgument(
            f"channel_binding must be disable, prefer or require, not {channel_binding!r:.40}."
        )
    is_strict = options.pop("sslaccept", None) == "strict"
    if is_strict and "sslcert" in options and "sslkey" not in options:  # Prisma's name for the root.
        options.setdefault("sslrootcert", options.pop("sslcert"))
    # asyncpg lacks channel binding. Verifying the certificate also rules out a man in the middle.
    if is_strict or (channel_binding == "require" and options.get("sslmode") not in _VERIFYING_MODES):
        options["sslmode"] = "verify-full"
        options.setdefault("sslrootcert", "system")
    if options.get("sslrootcert") == "system":
        options.setdefault("sslmode", "verify-full")
        options["sslrootcert"] = _find_system_certificates()
    for name in ("sslrootcert", "sslcert", "sslkey"):
        if name in options and options.get("sslmode") != "disable" and not os.path.exists(options[name]):
            # The value is not quoted, because it may be the key itself.
            raise InvalidArgument(f"The PostgreSQL URL's option {name} is not the path of an existing file.")


def _pop_addresses(options: _Options, authority_hosts: str) -> list[str]:
    """Remove `host` and `port` from `options`, and return each `host:port` or socket path that they name.

    As in libpq, the options override the authority, where Prisma writes a placeholder beside a socket.
    """
    authority = [_split_address(unquote(address)) for address in authority_hosts.split(",")]
    if "host" in options:
        hosts = list(map(_split_address, options.pop("host").split(",")))
        default_ports = [port for _, port in authority]
    elif authority[0][0]:
        hosts, default_ports = authority, [""]
    else:
        return []
    ports = options.pop("port").split(",") if "port" in options else default_ports
    if len(ports) not in (1, len(hosts)):
        raise InvalidArgument(f"The PostgreSQL URL has {len(hosts)} hosts, but {len(ports)} ports.")
    return [
        _join_address(host, port or default_port)
        for (host, port), default_port in zip(hosts, cycle(ports), strict=False)
    ]


def _split_address(address: str) -> tuple[str, str]:
    """Return the host and the port, which may be empty. A socket directory can contain colons."""
    if match := re.fullmatch(r"(\[.*\]|/.*|[^:]*):(\d+)", address):
        return match[1], match[2]
    return (f"[{address}]" if re.fullmatch(r"[\da-fA-F.]*(:[\da-fA-F.]*){2,}", address) else address), ""


def _join_address(host: str, port: str) -> str:
    if not host:
        raise InvalidArgument("The PostgreSQL URL has an empty entry in its list of hosts.")
    if not port:
        return host
    return f"{host}/.s.PGSQL.{port}" if host.startswith("/") else f"{host}:{port}"


def _parse_timeout(value: str) -> float | None:
    if not re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", value):
        raise InvalidArgument(f"connect_timeout must be a number of seconds, not {value!r:.40}.")
    return float(value) if float(value) > 0 else None


def _find_system_certificates() -> str:
    if path := ssl.get_default_verify_paths().cafile:
        return path
    raise InvalidArgument(
        "The PostgreSQL URL requires the system's root certificates, but OpenSSL finds no file of them. "
        "Set SSL_CERT_FILE, or give sslrootcert a path."
    )
