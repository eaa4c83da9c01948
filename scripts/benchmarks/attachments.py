"""The size of a repeated photo, a page of photos without media, and a sidebar page at two store sizes."""

import os
import sqlite3
from base64 import b64encode
from contextlib import AsyncExitStack, closing
from functools import partial

import psycopg

from scripts.benchmarks.harness import BACKENDS, get_sqlite_path, measure_medians, print_table
from threadstore import Store

PHOTO_BYTES = 3 * 10**6
PAGE_PHOTO_BYTES = 500_000
PAGE_SIZE = 50
THREAD_COUNTS = (100, 100_000)
ROUND_COUNT = 200
TEXT = "What is in this photo? " * 5

_COPY_THREAD = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copy_count})
INSERT INTO {table} ({names}) SELECT {values} FROM {table}, numbers
"""


def build_photo_message(byte_count):
    url = "data:image/jpeg;base64," + b64encode(os.urandom(byte_count)).decode()
    blocks = [{"type": "text", "text": TEXT}, {"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": blocks}


def connect_database(url):
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(get_sqlite_path(url), isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def measure_database_bytes(url):
    with connect_database(url) as connection:
        if url.startswith("sqlite"):
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        else:
            query = "SELECT pg_database_size(current_database())"
        return connection.execute(query).fetchone()[0]


async def measure_repeated_photo(url):
    """Return the megabytes by which the database grows for five sends of one photo, each pinned and rated."""
    message = build_photo_message(PHOTO_BYTES)
    async with Store(url) as store:
        thread, initial_bytes = store.thread("photos"), measure_database_bytes(url)
        for _ in range(5):
            [message_id] = (await thread.append(message)).ids
            await thread.pin(message_id)
            await thread.update_fields({"rating": 5}, message_id)
        assert [stored.data for stored in await thread.load()] == [message] * 5
        return (measure_database_bytes(url) - initial_bytes) / 10**6


async def measure_pages(url, round_count):
    """Return the median milliseconds of a page of photos without media, and of a page of text."""
    async with Store(url) as store:
        photo_thread, text_thread = store.thread("photos"), store.thread("text")
        for _ in range(PAGE_SIZE):
            await photo_thread.append(build_photo_message(PAGE_PHOTO_BYTES))
            await text_thread.append({"role": "user", "content": TEXT})
        operations = {"photos": partial(photo_thread.page, include_media=False), "text": text_thread.page}
        return await measure_medians(operations, round_count)


def copy_thread(url, copy_count):
    """Copy the only thread of a database in SQL, with other ids and times."""
    overrides = {
        "thread_id": "'thread-' || n",
        "created_at": "created_at - n",
        "updated_at": "updated_at - n",
    }
    with connect_database(url) as connection:
        for table in ("threadstore_threads", "threadstore_messages"):
            names = [column[0] for column in connection.execute(f"SELECT * FROM {table}").description]
            values = ", ".join(overrides.get(name, name) for name in names)
            connection.execute(
                _COPY_THREAD.format(copy_count=copy_count, table=table, names=", ".join(names), values=values)
            )


async def measure_sidebars(session, backend):
    """Return the median milliseconds of a page with previews, by `order_by` and index in `THREAD_COUNTS`."""
    operations = {}
    async with AsyncExitStack() as stores:
        for index, thread_count in enumerate((THREAD_COUNTS[0], session.scale_size(THREAD_COUNTS[1]))):
            url = session.create_database(backend)
            store = await stores.enter_async_context(Store(url))
            await store.thread("first").append(*[{"role": "user", "content": TEXT}] * 2)
            copy_thread(url, thread_count - 1)
            for order_by in ("updated_at", "created_at"):
                list_threads = partial(
                    store.threads, limit=PAGE_SIZE, order_by=order_by, include_preview=True
                )
                assert [info.preview for info in await list_threads()] == [TEXT.strip()] * PAGE_SIZE
                operations[order_by, index] = list_threads
        return await measure_medians(operations, session.scale_size(ROUND_COUNT))


async def run_benchmark(session):
    rows = []
    for backend in BACKENDS:
        megabytes = await measure_repeated_photo(session.create_database(backend))
        pages = await measure_pages(session.create_database(backend), session.scale_size(ROUND_COUNT))
        sidebars = await measure_sidebars(session, backend)
        rows.append([backend, megabytes, pages["photos"], pages["text"], *sidebars.values()])
        session.record_maximum_goal("Megabytes for five sends of a 3 MB photo", backend, megabytes, 4)
        page_ratio = pages["photos"] / pages["text"]
        session.record_maximum_goal(
            "A page of photos without media, over one of text", backend, page_ratio, 2
        )
        sidebar_ratio = max(sidebars[order_by, 1] / sidebars[order_by, 0] for order_by, _ in sidebars)
        session.record_maximum_goal(
            "A sidebar page at 100,000 threads, over one at 100", backend, sidebar_ratio, 1.1, "10% is noise."
        )
    header = ["Database", "Five photos, MB", "Page of photos", "Page of text"]
    header += [
        f"Sidebar by `{name}`, {count:,}" for count in THREAD_COUNTS for name in ("updated_at", "created_at")
    ]
    print_table("Attachments and listings, in median milliseconds", header, rows)
