"""The chat box, streaming replies, runs and compaction, in a browser."""

import asyncio
import re

import pytest
from playwright.async_api import expect
from starlette.responses import JSONResponse

from tests.support.chats import make_assistant_message, make_labeled_text, make_turns, make_user_message
from tests.support.servers import wait_until
from tests.support.upstream import DONE, encode_event, make_chunk, make_stream_response

pytestmark = pytest.mark.asyncio(loop_scope="session")

COMPLETIONS_URL = re.compile("/chat/completions")


async def send_message(page, text):
    await expect(page.get_by_label("Model", exact=True)).to_have_value("m")
    await page.locator("#text").fill(text)
    await expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled()
    await page.keyboard.press("Enter")


async def load_texts(thread):
    return [message.data["content"] for message in await thread.load()]


def script_paused_reply(upstream, *texts):
    """Script a reply that pauses between `texts`, and return the events that resume it."""
    events = [asyncio.Event() for _ in texts[1:]]
    parts = [make_chunk(role="assistant", content=texts[0])]
    for event, text in zip(events, texts[1:], strict=True):
        parts += [event, make_chunk(content=text)]
    usage = {"model": "m", "choices": [], "usage": {"prompt_tokens": 1234, "completion_tokens": 56}}
    upstream.script.append(make_stream_response(*parts, make_chunk("stop"), encode_event(usage), DONE))
    return events


async def test_reply_that_ends_during_a_switch_leaves_the_new_thread_open(page, open_page, store, upstream):
    await store.thread("b").append(make_user_message("In B"), make_assistant_message("B's reply"))
    [resume] = script_paused_reply(upstream, "Half", " done")
    await open_page(thread="a")
    await send_message(page, "In A")
    await expect(page.locator("#streaming")).to_contain_text("Half")
    held_routes = []
    await page.route(re.compile(r"/threads/b/parts"), lambda route: held_routes.append(route), times=1)
    await page.locator('#list a[title="b"]').click()
    resume.set()
    await expect(page.locator('#list a[title="a"]')).to_contain_text("2 messages")
    await (await wait_until(lambda: held_routes))[0].continue_()
    await send_message(page, "Next")
    await expect(page.locator("#transcript .text")).to_have_text(
        ["In B", "B's reply", "Next", "All is well."]
    )
    await expect(page.locator("h1")).to_have_text("b")
    assert await load_texts(store.thread("a")) == ["In A", "Half done"]


async def test_failed_send_restores_its_text_in_its_own_thread(page, open_page, store, upstream):
    for thread_id in "ab":
        await store.thread(thread_id).append(make_user_message(f"In {thread_id}"))
    await open_page(thread="a")
    held_routes = []
    await page.route(COMPLETIONS_URL, lambda route: held_routes.append(route), times=1)
    await send_message(page, "Do not lose this")
    await store.thread("a").append(make_assistant_message("From another client"))
    await expect(page.locator("#transcript .text")).to_have_text(["In a", "From another client"])
    await page.locator('#list a[title="b"]').click()
    await page.locator("#text").fill("Typed in b")
    async with page.expect_response(re.compile(r"/threads/a/runs")):
        await (await wait_until(lambda: held_routes))[0].abort()
    await expect(page.get_by_role("alert")).to_have_count(0)

    await page.go_back()
    await expect(page.locator("#text")).to_have_value("Do not lose this")
    await expect(page.locator("#composer .failure")).to_contain_text("The server is unreachable")
    await expect(page.locator("#transcript .message")).to_have_count(2)
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator("#transcript .text").last).to_have_text("All is well.")
    await page.go_forward()
    await page.reload()
    await expect(page.locator("#text")).to_have_value("Typed in b")


async def test_rejected_request_is_retried_without_a_duplicate(page, open_page, store, upstream):
    upstream.script += [JSONResponse({"error": {"message": "Slow down."}}, 429)] * 2
    await open_page(thread="a", panel="runs")
    await send_message(page, "Hello")
    await expect(page.locator("#transcript .failure")).to_contain_text("Slow down. (status 429)")
    await expect(page.locator("#text")).to_have_value("")
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator(".run .tag")).to_have_text(["failed", "failed"])
    await page.reload()
    await expect(page.get_by_label("Model", exact=True)).to_have_value("m")
    await expect(page.locator("#transcript .failure")).to_contain_text("429")
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator("#transcript .text")).to_have_text(["Hello", "All is well."])
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_error_in_mid_stream_is_shown_below_the_partial_reply(page, open_page, upstream):
    resume, error = asyncio.Event(), encode_event({"error": {"message": "The worker crashed."}})
    upstream.script.append(make_stream_response(make_chunk(role="assistant", content="Half"), resume, error))
    await open_page(thread="a")
    await send_message(page, "Hello")
    await expect(page.locator("#streaming")).to_contain_text("Half")
    resume.set()
    await expect(page.locator("#transcript .failure")).to_contain_text("The worker crashed.")
    await expect(page.locator("#transcript .text")).to_have_text(["Hello", "Half"])


async def test_only_deliberate_input_is_sent_and_a_stopped_reply_keeps_its_position(
    page, open_page, store, upstream
):
    script_paused_reply(upstream, "Once upon", " never sent")
    await open_page(thread="a")
    await expect(page.get_by_label("Model", exact=True)).to_have_value("m")
    await page.locator("#text").fill("   ")
    await page.keyboard.press("Enter")
    await page.locator("#text").fill("A sto")
    await page.get_by_label("Budget", exact=True).press("Enter")
    await page.locator("#text").fill("A story")
    await page.get_by_role("button", name="Send", exact=True).dblclick()
    await expect(page.locator("#streaming")).to_contain_text("Once upon")
    assert [run.status for run in await store.thread("a").list_runs()] == ["running"]

    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator('#transcript [data-index="1"]')).to_contain_text("interrupted")
    await expect(page.locator("#text")).to_be_focused()
    await send_message(page, "Go on")
    await expect(page.locator("#transcript .text")).to_have_text(
        ["A story", "Once upon", "Go on", "All is well."]
    )


async def test_reply_keeps_streaming_after_a_reload_and_allows_scrolling(page, open_page, store, upstream):
    await store.thread("a").append(*make_turns(15))
    await store.thread("b").append(make_user_message("In b"))
    events = script_paused_reply(upstream, "One", " two", " three" + "\nline" * 20, " four")
    await open_page(thread="a", panel="runs")
    await send_message(page, "Count")
    await expect(page.locator("#streaming")).to_contain_text("One")
    await page.reload()
    await page.locator('#list a[title="b"]').click()
    await page.go_back()
    events[0].set()
    await expect(page.locator("#streaming .text")).to_have_text("One two")
    await expect(page.locator("#streaming")).to_be_in_viewport()

    await page.locator("#transcript").evaluate("element => { element.scrollTop = 600 }")
    events[1].set()
    await expect(page.locator("#streaming")).to_contain_text("three")
    events[2].set()
    await expect(page.locator('#transcript [data-index="31"]')).to_contain_text("four")
    assert await page.locator("#transcript").evaluate("element => element.scrollTop") == pytest.approx(
        600, abs=2
    )
    await expect(page.locator(".run .tag")).to_have_text("completed")
    await expect(page.locator("#usage td")).to_have_text(["m reply", "1", "1,234", "0", "56"])


async def test_chat_shows_its_compaction_live_and_after_a_reload(page, open_page, store, upstream):
    await store.thread("a").append(*make_turns(3, size=140))
    [resume] = script_paused_reply(upstream, "Half", " done")
    await open_page(thread="a", panel="compactions")
    assert "token" not in page.url
    await page.get_by_label("Budget", exact=True).fill("700")
    await page.get_by_label("Strategy").select_option("summarize")
    await send_message(page, make_labeled_text("u3", 140))
    event_types = ["compaction:started", "compaction:state", "compaction:ended"]
    await expect(page.locator("#live-compaction code")).to_have_text(event_types)
    resume.set()
    await expect(page.locator("#transcript [data-index]")).to_have_count(8)

    await page.reload()
    await expect(page.locator("#compactions code")).to_have_text(event_types)
    await expect(page.locator("#compactions blockquote")).to_contain_text(
        f"Summary {len(upstream.summary_requests)}."
    )
    await expect(page.locator("#chart .compaction")).to_have_count(1)
    await expect(page.locator('#transcript [data-index="0"]')).to_contain_text("summarized")
    await page.get_by_role("link", name="What the model sees").click()
    await expect(page.locator("#view .message").first).to_contain_text("added by compaction")


async def test_compact_now_names_the_model_and_reports_a_failure(page, open_page, store, upstream):
    await store.thread("imported").append(*make_turns(20))
    await open_page(thread="imported", panel="compactions")
    await expect(page.get_by_label("Model", exact=True)).to_have_value("m")
    await page.get_by_label("Strategy").select_option("summarize")
    upstream.context_window = 1
    await page.get_by_role("button", name="Compact now").click()
    await expect(page.get_by_role("alert")).to_contain_text("Could not compact. The summarizer failed")
    upstream.context_window = 10**6
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator("#compactions blockquote")).to_contain_text("Summary")
    assert {request["model"] for request in upstream.summary_requests} == {"m"}


async def test_forecast_uses_the_current_budget_and_fallback_eviction_is_named(
    page, open_page, store, upstream
):
    await store.thread("a").append(*make_turns(10))
    await open_page(thread="a", view="current")
    await page.get_by_label("Budget", exact=True).fill("300")
    await page.get_by_label("Strategy").select_option("clear")
    await expect(page.locator("#view-size")).to_contain_text("The next turn will compact.")
    await page.get_by_role("link", name="Compactions").click()
    await page.get_by_role("button", name="Compact now").click()
    await expect(page.locator("#compactions")).to_contain_text("eviction took over")

    await page.get_by_role("link", name="What the model sees").click()
    await page.get_by_label("Budget", exact=True).fill("5000")
    await send_message(page, make_labeled_text("long", 200))
    await expect(page.locator("#transcript [data-index]")).to_have_count(22)
    await page.reload()
    await expect(page.locator("#view-size")).to_have_text(re.compile(r"in 22 messages\. .* from 5,000\.$"))
    await page.get_by_label("Which view").select_option(label="As last compacted")
    await expect(page.locator("#view-size")).to_contain_text("Over the budget of the last compaction.")


async def test_invalid_budget_is_reported_at_its_box(page, open_page, store):
    await store.thread("a").append(make_user_message("Hello"))
    await open_page(thread="a", view="current")
    await page.get_by_label("Budget", exact=True).fill("1000000000")
    await page.reload()
    await expect(page.locator("#composer .failure")).to_contain_text("from 1 to 999,999,999")
    await expect(page.locator("#view .text")).to_have_text("Hello")
    await page.get_by_label("Budget", exact=True).fill("1000")
    await expect(page.get_by_role("alert")).to_have_count(0)
