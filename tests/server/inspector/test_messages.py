"""How messages, branches and the chart are rendered, in a browser."""

import base64
import itertools
import json
import re

import pytest
from playwright.async_api import expect

from tests.support.chats import (
    make_assistant_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, Message, estimate_tokens

pytestmark = pytest.mark.asyncio(loop_scope="session")

HTML = '<img src=x onerror="document.title=1"><b>walrus</b>'


def make_image_message(*urls):
    return make_user_message([{"type": "image_url", "image_url": {"url": url}} for url in urls])


async def test_reasoning_and_tools_are_rendered_in_every_format(page, open_page, thread):
    arguments = json.dumps({"path": "é.py", "body": "a\nb"})
    await thread.append(
        make_assistant_message(
            [
                {"type": "thinking", "thinking": "Anthropic thought", "signature": "s"},
                {"type": "tool_use", "id": "c1", "name": "run_tests", "input": {}},
            ]
        ),
        make_user_message(
            [{"type": "tool_result", "tool_use_id": "c1", "content": "Boom", "is_error": True}]
        ),
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Responses thought"}]},
        {"type": "function_call", "call_id": "c2", "name": "write", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c2", "output": "Saved"},
    )
    await open_page()
    for index, text in enumerate(("Anthropic thought", "Responses thought")):
        reasoning = page.locator("#transcript .reasoning").nth(index)
        await expect(reasoning.get_by_text(text)).to_be_hidden()
        await reasoning.get_by_text("Reasoning").click()
        await expect(reasoning.get_by_text(text)).to_be_visible()
    await expect(page.locator("#transcript .tool .part-label")).to_have_text(
        ["Call to run_tests", "Error from run_tests", "Call to write", "Result of write"]
    )
    assert await page.locator("#transcript .call .text").inner_text() == "path: é.py\nbody:\n  a\n  b"


async def test_text_titles_and_attachments_never_run_as_markup(page, open_page, store):
    thread = store.thread(f"a/{HTML}")
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"><script>alert(1)</script></svg>'
    svg += " " * 100_000  # It is stored as an attachment, and omitted from the list's response.
    svg_url = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    await thread.append(
        Message({**make_user_message(HTML), "n": 10**30 + 1}, ".."),
        make_tool_calls("c", name=HTML),
        make_tool_result("c", HTML),
        make_image_message(svg_url, "https://example.invalid/pixel.png", "javascript:alert(1)"),
    )
    await thread.update(title=HTML)
    await thread.edit("..", make_user_message(f"{HTML} again"))
    dialogs = []
    page.on("dialog", lambda dialog: dialogs.append(dialog))
    await open_page()
    for selector in ("h1", "#list", "#transcript", "#view"):
        await expect(page.locator(selector)).to_contain_text(HTML)
    await expect(page.locator("#transcript img")).to_have_js_property("naturalWidth", 7)
    await expect(page.locator("#transcript .media").nth(1)).to_contain_text(
        "https://example.invalid/pixel.png"
    )
    await expect(page.locator("#transcript .message", has_text="edited")).to_have_attribute("data-index", "0")

    await page.locator("#transcript").press("j")
    await page.get_by_role("button", name="Versions of #1").click()
    await expect(page.locator("#versions .code")).to_contain_text(["again", str(10**30 + 1)])
    await page.keyboard.press("Escape")
    await page.get_by_label("Search").fill("walrus")
    await expect(page.locator("#list mark").first).to_have_text("walrus")
    assert (await page.locator('img[src="x"], a[href^="javascript"]').count(), dialogs) == (0, [])
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>markup</b>'")


async def test_left_out_messages_state_their_reason_and_a_draft_follows_its_parent(page, open_page, thread):
    await thread.append(make_user_message("First"))
    await thread.draft("draft", make_assistant_message("Half a reply"))
    await thread.append(
        make_assistant_message([]), make_user_message("Second"), make_tool_result("c", "Orphan")
    )
    await open_page()
    await expect(page.locator("#transcript .tag")).to_have_text(
        ["unfinished", "left out: empty", "left out by repair"]
    )
    await expect(page.locator("#transcript .text")).to_have_text(
        ["First", "Half a reply", "Second", "Orphan"]
    )
    await thread.append(*make_turns(10))
    await Compactor(300).context(thread)
    await page.get_by_role("button", name="Refresh").click()
    await expect(page.locator('#transcript [data-index="4"] .tag')).to_have_text("evicted")


async def test_chart_plots_measured_totals_on_a_linear_axis(page, open_page, thread):
    messages = [*make_turns(100, size=100), *make_turns(100, size=8)]
    await thread.append(*messages)
    await Compactor(300).context(thread)
    totals = [0, *itertools.accumulate(map(estimate_tokens, messages))]
    await open_page()
    line = page.locator("#chart .transcript")
    await expect(page.locator("#chart .compaction")).to_have_count(1)
    points = [tuple(map(float, pair.split(","))) for pair in (await line.get_attribute("d"))[1:].split("L")]
    (_, bottom), (middle_x, middle_y), (_, top) = points[0], points[len(points) // 2], points[-1]
    assert (bottom - middle_y) / (bottom - top) == pytest.approx(totals[200] / totals[400])
    await page.locator("#chart").hover(position={"x": middle_x, "y": 50})
    await expect(page.locator("#chart-readout")).to_have_text(f"{totals[200]:,} tokens at message 200")


async def test_expanded_huge_message_is_complete_and_laid_out_lazily(page, open_page, thread):
    text = "😀x" * 5000 + "many words " * 181_000
    await thread.append(make_user_message(text))
    await open_page(panel="runs")
    await page.get_by_role("button", name=f"Show all {len(text):,} characters").click()
    chunks = page.locator("#transcript .long > div")
    await expect(chunks.first).to_be_visible()
    is_complete = "chunks => chunks.every(chunk => chunk.textContent.isWellFormed()) && chunks.length"
    assert await chunks.evaluate_all(is_complete) > 200
    assert await page.locator("#transcript .long").evaluate(
        "element => [...element.textContent].length"
    ) == len(text)
    assert await chunks.last.evaluate("chunk => chunk.offsetHeight") == 2000  # The placeholder's height.


async def test_branches_are_browsed_without_a_write(page, open_page, thread):
    await thread.append(Message(make_user_message("Question"), "q"), make_assistant_message("One"))
    await thread.create_branch(make_assistant_message("Two"), make_user_message("Why two?"), parent_id="q")
    revision = (await thread.create_branch(make_assistant_message("Three"), parent_id="q")).revision
    await open_page()
    await expect(page.locator(".pager")).to_contain_text("3/3")
    await page.get_by_role("button", name="Previous branch").click()
    await expect(page).to_have_url(re.compile("branch="))
    await page.reload()
    await expect(page.locator(".pager")).to_contain_text("2/3")
    for selector in ("#transcript .text", "#view .text"):
        await expect(page.locator(selector)).to_have_text(["Question", "Two", "Why two?"])
    await expect(page.locator("#text")).to_be_disabled()
    assert await thread.revision() == revision

    await page.get_by_role("button", name="Activate").click()
    await expect(page.locator("#text")).to_be_enabled()
    assert (await thread.load())[-1].data["content"] == "Why two?"


async def test_changes_by_other_clients_appear_live(page, open_page, store, thread):
    await thread.append(Message(make_user_message("Secret"), "m"))
    await open_page()
    await thread.append(make_assistant_message("Reply"))
    await thread.update(title="Renamed")
    await store.thread("other").append(make_user_message("Hi"))
    await expect(page.locator("#list b")).to_have_text(["other", "Renamed"])
    await expect(page.locator("h1")).to_have_text("Renamed")
    await thread.erase("m")
    await expect(page.locator("#transcript .text")).to_have_text(["Reply"])
    await expect(page.locator("main")).not_to_contain_text("Secret")
    await thread.delete()
    await expect(page.locator("#transcript")).to_have_text("This thread has no messages.")
