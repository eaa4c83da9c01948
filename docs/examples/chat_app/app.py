# A complete chat backend. docs/tutorial.md explains it, and start.py runs it.

import os
from asyncio import to_thread
from functools import partial
from pathlib import Path

from fastapi import Body, FastAPI, HTTPException, Request
from openai import AsyncOpenAI
from pwdlib import PasswordHash
from starlette.middleware.sessions import SessionMiddleware

from threadstore import Compactor, Run, Store, generate_title, openai_summarizer, summarize_oldest
from threadstore.server import create_lifespan, threads_router

store = Store(os.environ.get("CHAT_DATABASE", "chat.db"))
app = FastAPI(lifespan=create_lifespan(store), max_body_size=32 * 2**20)
app.frontend("/", directory=Path(__file__).parent / "static")

MODEL = os.environ.get("CHAT_MODEL", "gpt-5-mini")
MAX_TOKENS = int(os.environ.get("CHAT_MAX_TOKENS", "100000"))
client = AsyncOpenAI()
compactor = Compactor(MAX_TOKENS, summarize_oldest(openai_summarizer(client, MODEL)))


def call_model(messages: list[dict], **options):
    return client.chat.completions.create(model=MODEL, messages=messages, **options)


async def generate_reply(run: Run):
    stream_model = partial(call_model, stream=True, stream_options={"include_usage": True})
    # `finish` ends the run with the reply, so that the user does not wait for the title.
    await compactor.stream_reply(run, stream_model, finish=True)
    await generate_title(run.thread, call_model)


app.add_middleware(SessionMiddleware, secret_key=os.environ["CHAT_SECRET"], same_site="strict")
hasher = PasswordHash.recommended()


def get_user(request: Request) -> str | None:
    return request.session.get("user")


@app.post("/session")
async def sign_in(
    request: Request, name: str = Body(pattern=r"^\w{1,40}$"), password: str = Body(min_length=8)
):
    # The first sign-in creates the account. No route exposes the unscoped store's metadata.
    await store.metadata.compare_and_set("passwords", name, None, await to_thread(hasher.hash, password))
    if not await to_thread(hasher.verify, password, await store.metadata.get("passwords", name)):
        raise HTTPException(401, "This name has a different password.")
    request.session["user"] = name


@app.get("/session")
async def get_session(request: Request):
    return {"user": get_user(request), "model": MODEL}


@app.delete("/session")
async def sign_out(request: Request):
    request.session.clear()


router = threads_router(store, get_user, compactor=compactor, run_handler=generate_reply)
app.include_router(router, prefix="/v1")
