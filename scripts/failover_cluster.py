"""A temporary PostgreSQL primary with a synchronous standby, for `scripts/check-failover`."""

import shutil
import time
from contextlib import ExitStack

import psycopg

from tests.support.postgres_server import PostgresServer

OUTAGE_SECONDS = (0.5, 0.5, 7, 7)
"""The delay before each promotion. A store retries for 5 seconds, so the longer ones reach callers."""
_WAIT_TIMEOUT_SECONDS = 120


def execute_sql(server, statement, *params):
    """Return the first value of `statement`, if it has one."""
    with psycopg.connect(server.url(), autocommit=True) as connection:
        cursor = connection.execute(statement, params or None)
        return next(iter(cursor.fetchone() or ()), None) if cursor.description else None


class Cluster(ExitStack):
    """`stop` fails over, and `start` restores a standby. The soak calls both to restart its server."""

    def __init__(self, binaries):
        super().__init__()
        self.primary, self.standby = PostgresServer(durable=True), PostgresServer(durable=True)
        self.primary.binaries = self.standby.binaries = binaries
        self.promotion_count = 0

    def __enter__(self):
        with ExitStack() as stack:
            for server in (self.primary, self.standby):
                stack.enter_context(server)
            self._create_first_standby()
            self.push(stack.pop_all())
        return self

    def build_url(self):
        hosts = ",".join(f"{server.host}:{server.port}" for server in (self.primary, self.standby))
        return f"postgresql://{self.primary.user}@{hosts}/postgres"

    def stop(self, mode):
        self.primary.stop(mode)
        time.sleep(OUTAGE_SECONDS[self.promotion_count % len(OUTAGE_SECONDS)])
        self.primary, self.standby = self.standby, self.primary
        self._set_synchronous_standbys("")
        execute_sql(self.primary, "SELECT pg_promote()")
        self.promotion_count += 1

    def start(self):
        """Make the former primary the standby, and wait until it has every commit."""
        shutil.rmtree(self.standby.directory / "data")
        self.standby._run_program(
            "pg_basebackup",
            "-d",
            self.primary.url(),
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        )
        self.standby.start()
        self._set_synchronous_standbys("*")
        self._wait_until("SELECT sync_state = 'sync' FROM pg_stat_replication WHERE state = 'streaming'")
        position = execute_sql(self.primary, "SELECT pg_current_wal_lsn()::text")
        self._wait_until("SELECT replay_lsn >= %s::pg_lsn FROM pg_stat_replication", position)

    def _create_first_standby(self):
        execute_sql(self.primary, "ALTER SYSTEM SET wal_keep_size = '1GB'")
        execute_sql(self.primary, "SELECT pg_reload_conf()")
        self.standby.stop()
        self.start()

    def _set_synchronous_standbys(self, names):
        execute_sql(self.primary, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        execute_sql(self.primary, "SELECT pg_reload_conf()")

    def _wait_until(self, condition_sql, *params):
        deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
        while not execute_sql(self.primary, condition_sql, *params):
            if time.monotonic() > deadline:
                raise TimeoutError(f"After {_WAIT_TIMEOUT_SECONDS} s, this is still false: {condition_sql}")
            time.sleep(0.05)
