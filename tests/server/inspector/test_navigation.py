"""The URL, scrolling, search, sign-in, the keyboard and the layout, in a browser."""

import re

import pytest
from playwright.async_api import expect

from tests.support.chats import make_assistant_message, make_system_message, make_turns, make_user_message
from threadstore import Message

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def jump_to_number(page, number):
    await page.get_by_label("Go to #").fill(str(number))
    await page.keyboard.press("Enter")


def locate_row(page, index):
    return page.locator(f'#transcript [data-index="{index}"]')


async def test_position_query_and_view_survive_reload_back_and_refresh(page, open_page, store, thread):
    await store.thread("other").append(make_user_message("walrus"))
    await thread.append(*make_turns(500, size=8))
    await open_page(q="walrus", thread=thread.id)
    await expect(locate_row(page, 999)).to_be_in_viewport()
    await page.get_by_label("Which view").select_option("current")
    await jump_to_number(page, 501)
    await expect(locate_row(page, 500)).to_be_focused()
    await locate_row(page, 510).evaluate("row => row.scrollIntoView()")
    await expect(page).to_have_url(re.compile("at=511"))

    await page.locator("#list a").click()
    await expect(page.locator("h1")).to_have_text("other")
    for action in (page.go_back, page.reload, page.get_by_role("button", name="Refresh").click):
        await action()
        await expect(locate_row(page, 510)).to_be_in_viewport()
        await expect(page.get_by_label("Search")).to_have_value("walrus")
        await expect(page.get_by_label("Which view")).to_have_value("current")


async def test_window_slides_and_recovers_from_a_network_failure(page, open_page, thread):
    await thread.append(*make_turns(500, size=8))
    await open_page(at=501, panel="runs")
    for index in (470, 440):
        await expect(page.locator("#transcript .message").first).to_have_attribute("data-index", str(index))
        await page.locator("#transcript").evaluate("element => { element.scrollTop = 0 }")
    await expect(locate_row(page, 410)).to_be_attached()
    await expect(locate_row(page, 440)).to_be_in_viewport()
    await expect(page.locator("#transcript .message")).to_have_count(60)

    await page.context.set_offline(True)
    await jump_to_number(page, 101)
    failure = page.locator("#transcript-pane > .failure")
    await expect(failure).to_contain_text("Could not load the messages. The server is unreachable.")
    await expect(failure.get_by_role("button", name="Retry")).to_be_visible()
    await page.context.set_offline(False)
    await page.locator("#transcript").evaluate("element => { element.scrollTop += 50 }")
    await expect(locate_row(page, 100)).to_be_in_viewport()
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_search_merges_shared_prompts_pages_and_finds_ids_and_titles(page, open_page, store):
    for index in range(35):
        prompt = make_system_message("You are a walrus.")
        await store.thread(f"orders/2027/{index:02}").append(prompt, make_user_message(f"Parcel {index}"))
    await store.thread("orders/2027/03").update(title="Lisbon trip")
    await open_page()
    await page.get_by_role("button", name="More threads").press("Enter")
    await expect(page.locator("#list a").nth(30)).to_be_focused()

    await page.keyboard.press("/")
    await page.keyboard.type("walrus\n")
    await expect(page.locator("#list-title")).to_have_text("1 result")
    await page.get_by_label("Search").fill("parcel")
    await page.get_by_role("button", name="More results").click()
    await expect(page.locator("#list-title")).to_have_text("35 results")
    for query in ("Lisb", "2027/03"):
        await page.get_by_label("Search").fill(query)
        await expect(page).to_have_url(re.compile(f"q={query[:4]}"))
        await expect(page.locator("#list a").first).to_have_attribute("title", "Lisbon trip\norders/2027/03")


async def test_hit_reveals_its_word_each_time_on_a_narrow_screen(page, open_page, thread):
    await thread.append(make_assistant_message("filler\n" * 3000 + "a walrus"), *make_turns(50))
    await page.set_viewport_size({"width": 390, "height": 800})
    await open_page(q="walrus")
    for _ in range(2):
        await page.get_by_role("link", name="Threads", exact=True).click()
        await page.locator("#list a").click()
        await expect(page.locator(".highlighted mark")).to_be_in_viewport()
        await page.locator("#transcript").evaluate("element => { element.scrollTop = 2000 }")
        await expect(page).to_have_url(re.compile("at="))
    assert await page.evaluate("document.documentElement.scrollWidth") == 390


async def test_link_to_a_removed_or_inactive_message_opens_the_thread(page, open_page, thread):
    await thread.append(*(Message(make_user_message(f"Text {name}"), name) for name in "abc"))
    await thread.remove("b")
    await thread.create_branch(make_user_message("Text d"), parent_id="a")
    await open_page(thread=thread.id, message="b")
    await expect(page.locator("#transcript-pane")).to_contain_text("Message b is not in this thread.")
    await expect(page.locator("#transcript .text")).to_have_text(["Text a", "Text d"])
    await page.goto(f"/#thread={thread.id}&message=c")
    await expect(page.locator(".highlighted")).to_contain_text("Text c")
    await expect(page.locator("#transcript-pane")).to_contain_text("This branch is inactive.")


async def test_sign_in_survives_escape_and_the_page_works_by_keyboard(page, store, thread):
    await thread.append(*make_turns(30))
    await page.goto("/")
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.locator("#sign-in")).to_contain_text("did not accept")
    await page.keyboard.press("Escape")
    await page.keyboard.type(f"{store.owner}\n")
    await expect(page.locator("#view-size")).to_contain_text("60 messages")

    await page.reload()
    await expect(locate_row(page, 59)).to_be_visible()
    await expect(page.locator("#text")).to_be_enabled()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.locator("#transcript")).to_be_focused()
    await page.keyboard.press("Tab")
    await expect(page.locator("#text")).to_be_focused()

    await expect(page.locator("#view-size")).to_contain_text("60 messages")
    for locator in (page.get_by_role("link", name="What the model sees"), page.get_by_label("Which view")):
        await expect(locator).to_be_in_viewport(ratio=1)
        assert await locator.evaluate("element => element.scrollWidth <= element.clientWidth")


async def test_page_under_a_prefix_has_no_chat_box_and_reports_a_failed_write(page, store, thread):
    await thread.append(make_user_message("Hello"))
    await page.goto(f"/debug/#token={store.owner}&panel=compactions")
    await expect(page.locator("#transcript .text")).to_have_text("Hello")
    await page.get_by_role("button", name="Compact now").click()
    await expect(page.get_by_role("alert")).to_contain_text("This server has no compactor.")
    await expect(page.locator("#composer")).to_have_count(0)


async def test_assets_are_cached_only_under_their_current_hash(page):
    response = await page.request.get("/")
    path = re.search(r'src="(inspector/\w{16}/main.js)"', await response.text())[1]
    responses = [
        response,
        await page.request.get(path),
        await page.request.get(f"inspector/{'0' * 16}/main.js"),
    ]
    assert [(each.status, "immutable" in each.headers["cache-control"]) for each in responses] == [
        (200, False),
        (200, True),
        (200, False),
    ]
