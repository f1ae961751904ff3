"""URLs as hosts and ORMs hand them out, on servers with and without TLS."""

import asyncio
import shutil
import subprocess
import traceback

import pytest

import harness_replay as hr
from tests.cli.conftest import cli
from tests.postgres.helpers import SECRET, read_ids, soon, write
from tests.postgres.test_connecting import other_connections
from tests.support import programs
from tests.support.postgres import PostgresServer, server_directory, unprivileged


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def certificates():
    """NAME.crt and NAME.key. The server's is for 127.0.0.1 alone, and "ca" signed it."""
    folder = server_directory()
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    authority = ["-addext", "keyUsage=keyCertSign"]
    for name, options in {
        "ca": authority,
        "stranger": authority,
        "server": [*signed, "-addext", "subjectAltName=IP:127.0.0.1"],
        "client": signed,
    }.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, **unprivileged())
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tls_server(certificates):
    """It takes nothing but TLS, and the role "client" must show a certificate."""
    programs.require("postgres")
    rules = certificates / "pg_hba.conf"
    rules.write_text("hostssl all client 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 trust\n")
    with PostgresServer(
        fsync="off",
        ssl="on",
        hba_file=rules,
        ssl_ca_file=certificates / "ca.crt",
        ssl_cert_file=certificates / "server.crt",
        ssl_key_file=certificates / "server.key",
    ) as server:
        server.sql("CREATE ROLE client LOGIN SUPERUSER")
        yield server


@pytest.fixture
def tls_url(tls_server, certificates, monkeypatch):
    """Makes a URL from a query. The system trusts the authority that `system` names."""

    def make(query, system="stranger"):
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / f"{system}.crt"))
        user = "client" if "sslcert" in query else "postgres"
        url = tls_server.url().replace("postgres@", f"{user}:{SECRET}@")
        return f"{url}?{query.format(certificates)}"

    return make


async def opens(url, **options):
    async with hr.connect(url, **options) as harness, harness.session("chat") as session:
        return session.last_seq > 0


async def refusal(url):
    with pytest.raises(hr.StoreError) as caught:
        await soon(opens(url))
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize("scheme", ["postgresql+asyncpg", "postgres+psycopg2", "POSTGRESQL"])
async def test_a_drivers_name_in_the_scheme_is_ignored(postgres_url, scheme):
    url = postgres_url.replace("postgresql", scheme)
    assert await opens(url, listen_url=f"{url}?connect_timeout=5")
    assert "chat" in (await cli("ls", url)).output


async def test_other_clients_parameters_are_accepted(postgres_url):
    for query in [
        "connect_timeout=0&",
        "connect_timeout=15&pgbouncer=true&connection_limit=1&pool_timeout=20",
        "sslmode=prefer&supa=base-pooler.x&workaround=supabase-pooler.vercel",
        "ssl=prefer&prepared_statement_cache_size=0&timeout=2.5",
        "ssl=false&pool=5&encoding=unicode",
        "channel_binding=prefer&gssencmode=disable&keepalives=1&sslsni=1",
        "keepalives_idle=30&keepalives_interval=10&keepalives_count=5&tcp_user_timeout=9000",
        "serverVersion=16&charset=utf8&min_size=1&max_size=5",
        "pool_max_conns=10&target_session_attrs=any&pgbouncer=false",
    ]:
        assert await opens(f"{postgres_url}?{query}"), query


async def test_server_settings_still_reach_the_server(connect, postgres_url):
    query = "connect_timeout=5&application_name=a%26b&options=-c%20work_mem%3D5MB"
    database = (await connect(f"{postgres_url}?{query}"))._database
    asked = "SELECT current_setting('application_name'), current_setting('work_mem')"
    assert await database.fetch(asked) == [("a&b", "5MB")]


async def test_pgbouncer_true_is_believed(connect, postgres_url):
    backend = await connect(f"{postgres_url}?pgbouncer=true")
    await write(backend, "s", 1)
    assert await backend._database.fetch("SELECT FROM pg_prepared_statements WHERE name > ''") == []


async def test_connection_limit_bounds_the_connections(connect, postgres_url, sql):
    backend = await connect(f"{postgres_url}?connection_limit=3")
    await backend.relay.start()
    await asyncio.gather(*(read_ids(backend, "s") for _ in range(30)))
    assert await other_connections(sql) <= 3


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("channel_binding=require", "sslmode=verify-full&sslrootcert=system"),
        ("sslmode=verify-full&channel_binding=require", "channel_binding in the URL cannot"),
        ("gssencmode=require", "gssencmode in the URL cannot"),
        ("require_auth=scram-sha-256", "require_auth in the URL cannot"),
        ("sslcrldir=lists", "sslcrl=FILE"),
        ("sslidentity=client.p12", "sslcert=FILE"),
        ("sslMode=require", "sslMode in the PostgreSQL URL is unknown"),
        (f"ssl={SECRET}", "ssl in the PostgreSQL URL must be one of"),
        ("sslmode=disable&sslrootcert=system", "write sslmode=verify-full"),
        (f"connect_timeout={SECRET}", "must be a number"),
        ("pgbouncer=perhaps", "true or false"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_before_connecting(proxy, query, said):
    assert said in await refusal(f"{proxy.url}?{query}")
    assert proxy.accepted == 0


async def test_a_variable_that_cannot_be_honoured_is_logged(postgres_url, monkeypatch, caplog):
    with monkeypatch.context() as patch:  # The fixture's psql would obey it.
        patch.setenv("PGCHANNELBINDING", "require")
        assert await opens(postgres_url)
    assert "PGCHANNELBINDING cannot be honoured" in caplog.text


async def test_tls_that_is_asked_for_is_never_given_up(postgres_url):
    for query in [
        "ssl=true",
        "ssl=require",
        "ssl=require&sslmode=disable",
        "sslmode=require&ssl=false",
        "sslmode=no-verify",
        "requiressl=1",
        "sslaccept=strict",
        "sslrootcert=system",
        "sslmode=prefer&sslrootcert=system",
    ]:
        assert "server does not offer" in await refusal(f"{postgres_url}?{query}"), query


@pytest.mark.parametrize(
    ("query", "system"),
    [
        ("ssl=require", "stranger"),
        ("ssl=verify-full&sslrootcert={0}/ca.crt", "stranger"),
        ("sslmode=verify-full&sslrootcert=system&channel_binding=prefer", "ca"),
        ("sslaccept=strict", "ca"),
        ("sslrootcert=system&sslcert={0}/client.crt&sslkey={0}/client.key", "ca"),
    ],
)
async def test_tls_connects(tls_url, query, system, caplog):
    assert await opens(tls_url(query, system))
    assert not caplog.text


async def test_ssl_true_says_that_it_checks_no_certificate(tls_url, caplog):
    assert await opens(tls_url("ssl=true"))
    assert "without checking the server's certificate" in caplog.text


async def test_tls_versions_hold_with_the_systems_authorities(connect, tls_url):
    backend = await connect(tls_url("sslrootcert=system&ssl_max_protocol_version=TLSv1.2", "ca"))
    asked = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert await backend._database.fetch(asked) == [("TLSv1.2",)]


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("sslmode=verify-full", "add sslrootcert=system"),
        ("sslmode=verify-full&sslrootcert=system", "certificate was refused"),
        ("sslmode=require&sslrootcert=system", "certificate was refused"),
        ("sslmode=verify-ca&sslrootcert={0}/stranger.crt", "certificate was refused"),
        ("sslmode=verify-ca&sslrootcert={0}/absent.crt", "file that sslrootcert names"),
        ("sslmode=verify-ca&sslrootcert={0}/pg_hba.conf", "check the certificate"),
        ("sslmode=require&sslcert={0}/client.crt&sslkey={0}/absent", "file that sslkey names"),
        ("sslmode=require&sslcert={0}/client.crt&sslkey={0}/ca.key", "check the certificate"),
        ("sslrootcert=system&sslcert={0}/absent.crt", "file that sslcert names"),
    ],
)
async def test_a_certificate_problem_is_reported_as_one(tls_url, query, said):
    message = await refusal(tls_url(query))
    assert said in message and "server is running" not in message


async def test_the_systems_authorities_vouch_only_for_the_hosts_name(tls_url):
    url = tls_url("sslmode=verify-ca&sslrootcert=system", "ca").replace("127.0.0.1", "localhost")
    assert "not valid for 'localhost'" in await refusal(url)
