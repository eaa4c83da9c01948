"""A FastAPI and SQLModel application, with its own Alembic environment and a foreign key to its threads."""

import asyncio
from typing import Annotated

import httpx
import pytest
from alembic import command
from alembic.config import Config
from fastapi import Depends, FastAPI, HTTPException
from sqlalchemy import ForeignKeyConstraint, text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel, select
from sqlmodel.ext.asyncio.session import AsyncSession

from tests.database.test_bound import open_engine
from tests.support.chats import load_transcript, make_user_message
from threadstore import Conflict, Store, schema

ALEMBIC_ENVIRONMENT = """
from alembic import context
from threadstore.schema import include_name

context.configure(**context.config.attributes, include_name=include_name)
context.run_migrations()
"""


def define_ticket_model(threads):
    class Base(SQLModel, registry=registry()):
        pass

    class Ticket(Base, table=True):
        __table_args__ = (
            ForeignKeyConstraint(
                ["owner", "thread_id"], [threads.c.owner, threads.c.thread_id], ondelete="CASCADE"
            ),
        )
        id: int | None = Field(default=None, primary_key=True)
        owner: str
        thread_id: str

    return Ticket


def autogenerate_and_upgrade(connection, metadata, directory):
    """Run the application's migrations as its developer would, and return the generated revision."""
    config = Config(
        directory / "alembic.ini", attributes={"connection": connection, "target_metadata": metadata}
    )
    command.init(config, str(directory / "alembic"))
    (directory / "alembic" / "env.py").write_text(ALEMBIC_ENVIRONMENT)
    template = directory / "alembic" / "script.py.mako"
    template.write_text(
        template.read_text().replace("import sqlalchemy as sa", "import sqlalchemy as sa, sqlmodel")
    )
    config.set_main_option("script_location", str(directory / "alembic"))
    command.revision(config, "tickets", autogenerate=True)
    command.upgrade(config, "head")
    command.check(config)
    [path] = (directory / "alembic" / "versions").glob("*.py")
    return path.read_text()


def create_ticket_app(store, engine, ticket_model, threads):
    app = FastAPI()

    async def open_session():
        async with AsyncSession(engine) as session:
            yield session

    session_type = Annotated[AsyncSession, Depends(open_session)]

    @app.post("/tickets/{thread_id}")
    async def create_ticket(thread_id: str, question: str, session: session_type):
        await store.scoped("ann").bind_session(session).thread(thread_id).append(make_user_message(question))
        session.add(ticket_model(owner="ann", thread_id=thread_id))
        await session.flush()
        if question == "spam":
            raise HTTPException(422)
        await session.commit()

    @app.get("/tickets")
    async def list_tickets(session: session_type):
        query = select(ticket_model.thread_id, threads.c.message_count).join(threads)
        return dict((await session.exec(query)).all())

    return app


@pytest.mark.parametrize(
    ("url", "schema_name"), [("sqlite", None), ("postgres", None), ("postgres", "chat")], indirect=["url"]
)
async def test_tickets_commit_join_and_cascade_with_their_threads(url, schema_name, tmp_path, sql):
    threads = schema.build_threads_table(schema_name)
    ticket_model = define_ticket_model(threads)
    async with Store(url, schema=schema_name) as store, open_engine(url) as engine:
        async with engine.begin() as connection:
            revision = await connection.run_sync(autogenerate_and_upgrade, ticket_model.metadata, tmp_path)
        assert (revision.count("op.create_table"), revision.count("op.drop_table")) == (1, 1)
        assert await schema.check(url, schema=schema_name) == []

        transport = httpx.ASGITransport(create_ticket_app(store, engine, ticket_model, threads))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            responses = await asyncio.gather(
                *(
                    client.post(f"/tickets/{thread_id}", params={"question": question})
                    for thread_id, question in [("a", "hi"), ("a", "hi"), ("b", "spam"), ("c", "hi")]
                )
            )
            assert [response.status_code for response in responses] == [200, 200, 422, 200]
            assert (await client.get("/tickets")).json() == {"a": 2, "c": 1}
        assert await store.scoped("ann").thread("b").info() is None
        await store.scoped("ann").thread("a").delete()
        assert sql("SELECT thread_id FROM ticket") == [("c",)]


@pytest.mark.parametrize("action", ["NO ACTION", "RESTRICT"])
async def test_a_restricting_foreign_key_makes_delete_a_conflict(url, store, thread, sql, action):
    await thread.append(make_user_message("hi"))
    sql(
        "CREATE TABLE ticket (owner TEXT, thread_id TEXT, "
        f"FOREIGN KEY (owner, thread_id) REFERENCES threadstore_threads ON DELETE {action})"
    )
    sql("INSERT INTO ticket VALUES ('', ?)", thread.id)
    with pytest.raises(Conflict, match="ON DELETE CASCADE"):
        await thread.delete()
    assert await load_transcript(thread) == [make_user_message("hi")]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_an_uncommitted_reference_does_not_block_writes_to_its_thread(url, store, thread, sql):
    await thread.append(make_user_message("hi"))
    sql("CREATE TABLE ticket (a TEXT, b TEXT, FOREIGN KEY (a, b) REFERENCES threadstore_threads)")
    async with open_engine(url) as engine, engine.begin() as connection:
        await connection.execute(text("INSERT INTO ticket VALUES ('', :id)"), {"id": thread.id})
        assert (await thread.save([make_user_message("edited")])).revision == 2
