"""PostgreSQL URLs as hosts, ORMs and libpq write them."""

import shutil
import ssl
import subprocess
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.chats import make_user_message
from tests.support.postgres_server import PostgresServer, find_free_port
from threadstore import InvalidArgument, Store, Unavailable
from threadstore.database.url import parse_database_url

pytestmark = pytest.mark.usefixtures("migrated_database")
READ_WRITE = {"target_session_attrs": "read-write"}


async def test_each_url_form_reaches_the_same_tables(postgres_url, postgres_server):
    port, database = postgres_server.port, urlsplit(postgres_url).path[1:]
    urls = [
        f"{postgres_url}?sslmode=prefer&channel_binding=prefer&connect_timeout=15&pool_timeout=15",
        f"{postgres_url}?supa=base-pooler.x&pgbouncer=true&workaround=supabase-pooler.vercel",
        f"{postgres_url}?schema=public&connection_limit=5&socket_timeout=3&sslaccept=accept_invalid_certs",
        f"{postgres_url}?keepalives=1&keepalives_idle=30&gssencmode=disable&fallback_application_name=chat",
        f"{postgres_url}?options=-c%20statement_timeout%3D9000&lock_timeout=9000&pool_max_conns=4",
        f"jdbc:postgresql://127.0.0.1:{port}/{database}?user=postgres&password=p&ssl=false&currentSchema=public"
        "&ApplicationName=chat&prepareThreshold=0&targetServerType=primary&connectTimeout=9",
        f"postgresql://postgres@127.0.0.1:{find_free_port()},127.0.0.1:{port}/{database}",
        f"postgresql+psycopg://postgres@/{database}?host=127.0.0.1:{find_free_port()}&host=127.0.0.1:{port}",
        f"host=127.0.0.1 port = {port} dbname='{database}' user=postgres application_name='my chat'",
        f"hostaddr=127.0.0.1 port={port} dbname={database} user=postgres",
    ]
    for count, url in enumerate(urls, 1):
        async with Store(url) as store:
            assert (await store.thread("t").append(make_user_message("hi"))).revision == count


@pytest.mark.parametrize(
    ("url", "expected_options"),
    [
        ("postgres://u@h/d?options=endpoint%3Dep-1", {"host": "h", "options": "endpoint=ep-1"}),
        ("postgres://u@h/d?sslmode=verify-full&ssl=true", {"host": "h", "sslmode": "verify-full"}),
        ("postgres://u@h/d?ssl=true&sslmode=verify-ca", {"host": "h", "sslmode": "verify-ca"}),
        ("postgres://u@h/d?sslmode=no-verify", {"host": "h", "sslmode": "require"}),
        ("postgres://u@localhost/d?host=/cloudsql/a:b:c", {"host": "/cloudsql/a:b:c"}),
        ("postgres://u@%2Frun%2Fpg:6432/d", {"host": "/run/pg/.s.PGSQL.6432"}),
        ("postgres://u@[::1]:1,[::2]/d", {"host": "[::1]:1,[::2]", **READ_WRITE}),
        ("postgres://u@a,b/d?target_session_attrs=any", {"host": "a,b", "target_session_attrs": "any"}),
        ("host=::1,b port=1,2", {"host": "[::1]:1,b:2", **READ_WRITE}),
        (r"host=h password='it\'s a+b&c' sslmode=''", {"host": "h", "password": "it's a+b&c"}),
        ("postgres:///d?service=chat", {"service": "chat"}),
    ],
)
def test_options_are_translated_for_asyncpg(url, expected_options):
    assert dict(parse_qsl(urlsplit(parse_database_url(url).target).query)) == expected_options


@pytest.mark.parametrize(
    "option",
    [
        "sslrootcert=system",
        "sslaccept=strict",
        "sslmode=require&channel_binding=require",
        "channelBinding=require",
        "sslrootcert=system&hostaddr=127.0.0.1",
    ],
)
def test_system_certificates_are_verified(option, monkeypatch):
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, __file__)
    options = dict(parse_qsl(urlsplit(parse_database_url(f"postgres://h/d?{option}").target).query))
    assert options == {"host": "h", "sslmode": "verify-full", "sslrootcert": __file__}


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("postgres://u:hunter2@h/d?gssencmode=require", "gssencmode"),
        ("postgres://u@h/d?oauth_client_secret=hunter2", "oauth_client_secret"),
        ("postgres://u:hunter2@h/d?connect_timeout=soon", "connect_timeout.*'soon'"),
        ("postgres://u:hunter2@h/d?channel_binding=requir", "channel_binding.*'requir'"),
        ("postgres://u@h/d?sslkey=hunter2", "sslkey is not the path"),
        ("host=a,b,c port=1,2 password=hunter2", "3 hosts, but 2 ports"),
        ("host=h password='hunter2", "malformed at offset 7"),
        ("postgres://u:hunter2@a,,b/d", "empty entry"),
        ("jdbc:mysql://h/d?password=hunter2", "jdbc:mysql:/"),
    ],
)
def test_an_invalid_option_is_named_without_secrets(url, expected_error):
    with pytest.raises(InvalidArgument, match=expected_error) as raised:
        Store(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("option", ["sslmod", "conection_limit", "pasword"])
async def test_a_misspelled_option_is_named(postgres_url, option):
    with pytest.raises(InvalidArgument, match=option) as raised:
        await Store(f"{postgres_url}?{option}=hunter2").open()
    assert "hunter2" not in str(raised.value)


@pytest.fixture
def tls_server(postgres_binaries):
    """A server that accepts only TLS, with a self-signed certificate for `localhost` in `data/server.crt`."""
    with PostgresServer() as server:
        server.stop()
        data_directory = server.directory / "data"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
        subprocess.run(
            [*command.split(), "-keyout", "server.key", "-out", "server.crt"],
            cwd=data_directory,
            check=True,
            capture_output=True,
        )
        if server.system_user:
            shutil.chown(data_directory / "server.key", server.system_user)
        (data_directory / "postgresql.auto.conf").write_text("ssl = on\n")
        (data_directory / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 trust\n")
        server.start()
        yield server


async def test_postgres_tls_handshake_verifies_the_certificate(tls_server):
    certificate_path = tls_server.directory / "data" / "server.crt"
    address_url = tls_server.url()
    name_url = address_url.replace("127.0.0.1", "localhost")
    for url in (
        f"{address_url}?sslmode=require",
        f"{address_url}?sslmode=verify-ca&sslrootcert={certificate_path}&channel_binding=require",
        f"{name_url}?sslmode=require&sslrootcert={certificate_path}&channel_binding=require",
        f"{name_url}?sslmode=require&sslcert={certificate_path}&sslaccept=strict",
    ):
        async with Store(url) as store:
            assert list(await store.threads()) == []
    for url, reason in (
        (f"{name_url}?sslmode=require&channel_binding=require", "self.signed"),
        (f"{address_url}?sslmode=verify-full&sslrootcert={certificate_path}", "address mismatch"),
    ):
        with pytest.raises(Unavailable, match=f"TLS certificate.*{reason}"):
            await Store(url).open()
