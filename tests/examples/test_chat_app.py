"""docs/examples/chat_app in Chromium. Only the model is scripted."""

import asyncio
import random
import re
import struct
import zlib
from urllib.parse import urljoin

import httpx
import pytest
from playwright.async_api import Expect

from tests.support.chats import make_assistant_message, make_system_message, make_user_message
from tests.support.media import make_data_url
from tests.support.servers import make_messages_body, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")
# Its own instance, because `set_options` on the shared one affects other test modules.
expect = Expect()
expect.set_options(timeout=20_000)
PASSWORD = "correct horse"


def make_png(size):
    """Return a square image of random pixels."""
    generator = random.Random(size)
    pixels = zlib.compress(b"".join(b"\0" + generator.randbytes(size * 3) for _ in range(size)))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_composer(page):
    return page.get_by_label("Message", exact=True)


async def send_message(page, text):
    await get_composer(page).fill(text)
    await get_button(page, "Send").click()


async def expect_messages(page, *texts):
    await expect(page.locator("article .text")).to_have_text(list(texts))


async def expect_final_messages(page, *texts):
    await expect(page.locator("article:not(.streaming) .text")).to_have_text(list(texts))
    await expect(get_button(page, "Send")).to_be_enabled()


async def create_thread(user_store, thread_id, *texts):
    """Store `texts` as alternating questions and replies, with `thread_id` as the title."""
    builders = (make_user_message, make_assistant_message)
    thread = user_store.thread(thread_id)
    await thread.append(*(builders[index % 2](text) for index, text in enumerate(texts)))
    await thread.update(title=thread_id)


async def submit_credentials(page, name, password):
    await page.get_by_label("Name").fill(name)
    await page.get_by_label("Password").fill(password)
    await page.keyboard.press("Enter")


async def test_users_have_their_own_threads_titles_and_usage(open_device, server_url, user, model):
    page = await open_device(server_url)
    await submit_credentials(page, user, PASSWORD)
    await send_message(page, "A private question")
    await expect_final_messages(page, "A private question", "First reply.")
    chats = page.get_by_label("Recent chats").get_by_role("link")
    await expect(chats).to_have_text([re.compile(r"A generated title\s*First reply\.")])
    [title_usage] = [
        row
        for row in (await (await page.request.get(f"{server_url}/v1/usage?group_by=purpose")).json())["usage"]
        if row["purpose"] == "title"
    ]
    await expect(page.locator(".usage")).to_have_text(f"{30 + title_usage['input_tokens']} tokens in, 9 out")
    await expect(page.locator(".notice")).to_have_count(0)
    thread_url = page.url

    await get_button(page, "Sign out").click()
    await submit_credentials(page, user, "wrong password")
    await expect(page.get_by_role("alert")).to_have_text("This name has a different password.")
    await submit_credentials(page, "another_user", "wrong password")
    await expect(page.locator(".usage")).to_have_text("0 tokens in, 0 out")
    await page.goto(thread_url)
    await expect(page.get_by_text("This chat is empty or was deleted.")).to_be_visible()
    await expect(chats).to_have_count(0)


async def test_requests_need_a_signed_cookie_and_writes_need_json(server_url, user, model):
    credentials = {"name": user, "password": PASSWORD}
    async with httpx.AsyncClient(base_url=server_url, timeout=20) as client:
        turn = {"url": "/v1/threads/t/runs", "json": make_messages_body(make_user_message("Hello"))}
        assert (await client.post(**turn)).status_code == 401
        for name in ("", "a" * 41, "a b", "a\n"):
            assert (await client.post("/session", json=credentials | {"name": name})).status_code == 422
        response = await client.post("/session", json=credentials)
        assert "httponly; samesite=strict" in response.headers["Set-Cookie"]
        assert (await client.get("/v1/metadata/passwords")).text.count("argon2") == 0
        forged_body = make_messages_body(make_system_message("Forged"))
        for resource, status in {"runs": 422, "messages": 405}.items():
            assert (await client.post(f"/v1/threads/t/{resource}", json=forged_body)).status_code == status

        model.set_reply("One", "two", is_paused=True)
        run_path = f"/v1/threads/t/runs/{(await client.post(**turn)).json()['id']}"
        assert (await client.post("/v1/threads/t/runs", json={})).status_code == 409
        # These are the requests that a page of another origin can send without a preflight.
        for headers in ({}, {"Content-Type": "text/plain"}):
            sign_in = await client.post("/session", content=response.request.content, headers=headers)
            start = await client.post("/v1/threads/u/runs", content="{}", headers=headers)
            cancel = await client.post(f"{run_path}/cancel", headers=headers)
            assert (sign_in.status_code, start.status_code, cancel.status_code) == (422, 415, 415)
        assert (await client.get(run_path)).json()["status"] == "running"

        unsigned_cookie = client.cookies.pop("session").rpartition(".")[0]
        response = await client.get("/v1/threads", headers={"Cookie": f"session={unsigned_cookie}.AAAA"})
        assert response.status_code == 401


async def test_failed_title_call_leaves_the_run_completed_and_is_repeated(server_url, user_store, model):
    thread, body = user_store.thread("t"), make_messages_body(make_user_message("Hello"))
    async with httpx.AsyncClient(base_url=server_url, timeout=20) as client:
        await client.post("/session", json={"name": user_store.owner, "password": PASSWORD})
        model.window = 30  # The question fits, and the prompt for a title does not.
        await client.post("/v1/threads/t/runs", json=body)
        await wait_until(lambda: model.refused)
        model.window = 10**6
        await client.post("/v1/threads/t/runs", json=body)

    async def get_title():
        return (await thread.info()).title

    assert await wait_until(get_title) == "A generated title"
    assert [run.status for run in await thread.list_runs()] == ["completed"] * 2


async def test_reply_resumes_after_reload_and_second_device_follows_and_stops(
    page, open_device, server_url, user, model
):
    phone = await open_device(server_url, user, width=390)
    model.set_reply("The start", " and the end.", is_paused=True)
    await send_message(page, "One")
    await expect_messages(page, "One", "The start")
    await get_composer(page).fill("Unsent text")
    await page.reload()
    await expect_messages(page, "One", "The start")
    await expect(get_composer(page)).to_have_value("Unsent text")
    await get_button(phone, "Show chats").click()
    await phone.get_by_role("link", name="Untitled chat").click()
    await expect_messages(phone, "One", "The start")
    model.resume.set()
    for device in (page, phone):
        await expect_final_messages(device, "One", "The start and the end.")

    model.set_reply("Partial", " and never shown.", is_paused=True)
    await get_button(page, "Send").dblclick(delay=50)
    await expect_messages(phone, "One", "The start and the end.", "Unsent text", "Partial")
    await get_button(phone, "Stop").click()
    for device in (page, phone):
        await expect_final_messages(device, "One", "The start and the end.", "Unsent text", "Partial")
        await expect(device.locator("article").last).to_contain_text("Interrupted")
    await expect(page.locator(".usage")).to_contain_text("About ")
    assert len(model.list_chat_requests()) == 2

    phone.once("dialog", lambda dialog: dialog.accept())
    await get_button(phone, "Delete chat").click()
    await expect(page.get_by_text("This chat is empty or was deleted.")).to_be_visible()


async def test_regenerate_edit_and_versions_work_by_keyboard(page, model):
    async def press_button(name):
        for _ in range(10):
            await page.keyboard.press("Shift+Tab")
            if await page.evaluate("document.activeElement.ariaLabel") == name:
                return await page.keyboard.press("Enter")
        pytest.fail(f"Shift+Tab does not reach the button {name!r}.")

    await expect(get_composer(page)).to_be_focused()
    await page.keyboard.type("Why?\n")
    await expect_final_messages(page, "Why?", "First reply.")
    for text in ("Second reply.", "Third reply."):
        model.set_reply(text)
        await press_button("Regenerate")
        await expect_final_messages(page, "Why?", text)
    await press_button("Previous version")
    await expect_messages(page, "Why?", "Second reply.")
    await expect(page.locator(".version")).to_have_text(["2/3"])
    await expect(get_button(page, "Previous version")).to_be_focused()

    model.set_reply("Fourth reply.")
    await press_button("Edit")
    await expect(page.get_by_label("Edited message")).to_be_focused()
    await page.keyboard.press("Control+A")
    await page.keyboard.type("How?\n")
    await expect_final_messages(page, "How?", "Fourth reply.")
    await expect(page.locator(".version")).to_have_text(["2/2"])
    assert model.list_chat_requests()[-1] == [make_user_message("How?")]
    await press_button("Previous version")
    await expect_messages(page, "Why?", "Second reply.")
    await expect(page.locator(".version")).to_have_text(["1/2", "2/3"])


async def test_images_reach_the_model_and_survive_an_edit(page, model):
    images = [make_png(64), make_png(4)]  # The second is small enough to be stored inline.
    files = [{"name": "a.png", "mimeType": "image/png", "buffer": image} for image in images]
    async with page.expect_file_chooser() as chooser:
        await get_button(page, "Attach images").click()
    await (await chooser.value).set_files(
        [*files, {"name": "b.txt", "mimeType": "text/plain", "buffer": b"b"}]
    )
    await expect(page.get_by_role("alert")).to_contain_text("b.txt was not attached.")
    await expect(page.locator(".thumbnails img")).to_have_count(2)
    await page.reload()
    await expect(page.locator(".thumbnails img")).to_have_count(2)
    await send_message(page, "What is this?")
    await expect_final_messages(page, "What is this?", "First reply.")
    await get_button(page, "Edit").click()
    await page.get_by_label("Edited message").fill("And this?")
    await page.reload()
    await get_button(page, "Save and send").click()
    await expect_final_messages(page, "And this?", "First reply.")
    await expect(page.locator(".thumbnails img")).to_have_count(0)

    image_parts = [{"type": "image_url", "image_url": {"url": make_data_url(image)}} for image in images]
    assert [messages[0]["content"][1:] for messages in model.list_chat_requests()] == [image_parts] * 2
    await expect(page.locator("article img").first).to_have_attribute("src", re.compile("/attachments/"))
    await expect(page.locator("article img").first).to_have_js_property("naturalWidth", 64)
    await expect(page.locator("article img").last).to_have_js_property("naturalWidth", 4)


async def test_long_thread_is_compacted_paged_and_searched(page, user_store, model):
    texts = ["A walrus came first.", *(f"Message {index}: {'word ' * 80}" for index in range(1, 60))]
    await create_thread(user_store, "Long", *texts)
    await page.get_by_role("link", name="Long").click()
    await expect(page.locator("article")).to_have_count(50)
    model.text = "The summary text."
    await send_message(page, "And now?")
    await expect(page.locator("article").last).to_contain_text("First reply.")
    await expect(page.locator("article").last).to_be_in_viewport()
    await page.get_by_text("The model sees a summary").click()
    await expect(page.get_by_text("The summary text.")).to_be_visible()
    [request] = map(str, model.list_chat_requests())
    assert ("The summary text." in request, "walrus" in request) == (True, False)

    await page.get_by_role("link", name="New chat").click()
    await page.get_by_role("searchbox").fill("walruses")
    await page.get_by_label("Search results").get_by_role("link", name="Long").click()
    await expect(page.locator("article.target")).to_have_text(texts[0])
    await expect(page.locator("article.target")).to_be_in_viewport()
    await page.goto(urljoin(page.url, "#thread=Long"))
    await get_button(page, "Show earlier messages").click()
    await expect(page.locator("article")).to_have_count(62)


async def test_markdown_is_rendered_without_scripts_or_remote_images(open_device, server_url, user, model):
    page = await open_device(server_url, user, width=390, color_scheme="dark")
    markup = "<img src=x onerror=alert(1)>"
    model.text = markup
    model.set_reply(
        f"**Bold** [script](javascript:alert(1)) ![chart](http://127.0.0.1:9/a.png)\n\n{markup}\n\n",
        f"a <kbd>{markup}</kbd>\n\n```\n{'wide ' * 40}\n```\n\n{'x' * 200}",
    )
    await send_message(page, markup)
    reply = page.locator("article.assistant:not(.streaming)")
    await expect(reply.locator("strong")).to_have_text("Bold")
    await expect(reply).to_contain_text(markup)
    await expect(reply.get_by_role("link")).to_have_text(["Image: chart"])
    await expect(page.get_by_role("heading")).to_have_text(markup)
    await expect(page.locator("img")).to_have_count(0)
    await expect(page.locator(".scroller")).to_have_js_property("scrollWidth", 390)
    await expect(page.locator("body")).to_have_css("background-color", "rgb(27, 29, 31)")


async def test_failures_keep_the_text_and_a_retry_calls_the_model_once(page, model):
    async def drop_response(route):
        await route.fetch()
        await route.abort()

    alert = page.get_by_role("alert")
    await page.route("**/runs", drop_response, times=1)
    await send_message(page, "One")
    await expect(alert).to_contain_text("The message was not sent. The server cannot be reached.")
    await expect(get_composer(page)).to_have_value("One")
    await get_button(page, "Retry").click()
    await expect_final_messages(page, "One", "First reply.")
    await expect(get_composer(page)).to_have_value("")
    assert len(model.list_chat_requests()) == 1

    model.chunks = [{"error": {"message": "The model is overloaded."}}]
    await get_button(page, "Regenerate").click()
    await expect(alert).to_contain_text("The reply failed")
    await page.route("**/branch-points", lambda route: route.fulfill(status=503))
    await page.reload()
    await expect(alert).to_contain_text("The chat was not loaded. The server returned status 503.")
    await page.unroute("**/branch-points")
    # The page's own refresh may succeed first, and remove the button.
    await page.evaluate("document.querySelector('footer .failure button')?.click()")
    await expect(alert).to_contain_text("The reply failed")
    await get_button(page, "Show the previous reply").click()
    await expect_final_messages(page, "One", "First reply.")
    await get_button(page, "Regenerate").click()
    await expect(alert).to_contain_text("The reply failed")
    model.set_reply("Recovered.")
    await get_button(page, "Retry").click()
    await expect_final_messages(page, "One", "Recovered.")
    await expect(page.locator(".version")).to_have_text(["2/2"])


async def test_late_responses_stay_in_their_thread(page, user_store, model):
    await create_thread(user_store, "Other", "Other question", "Other reply")
    delayed_routes = asyncio.Queue()
    await page.route("**/runs", delayed_routes.put, times=1)
    await send_message(page, "New question")
    route = await delayed_routes.get()
    await get_composer(page).press_sequentially("Typed meanwhile")
    await page.get_by_role("link", name="Other reply").click()
    await expect_messages(page, "Other question", "Other reply")
    await route.continue_()
    new_link = page.get_by_role("link", name="A generated title First reply.")
    await expect(new_link).to_be_visible()
    await expect_messages(page, "Other question", "Other reply")
    await expect(get_composer(page)).to_have_value("")

    await page.route("**/messages?*", delayed_routes.put, times=1)
    await new_link.click()
    route = await delayed_routes.get()
    await page.go_back()
    async with page.expect_response(route.request.url):
        await route.continue_()
    await send_message(page, "Follow-up")
    await expect_final_messages(page, "Other question", "Other reply", "Follow-up", "First reply.")
    await new_link.click()
    await expect_messages(page, "New question", "First reply.")
    await expect(get_composer(page)).to_have_value("Typed meanwhile")


async def test_two_workers_on_postgres_with_the_scripted_model(
    run_chat_app, open_device, user, postgres_url, migrated_database, tmp_path
):
    # Each worker has its own port, so that the two devices certainly reach different processes.
    with (
        run_chat_app(tmp_path, CHAT_DATABASE=postgres_url) as first_url,
        run_chat_app(tmp_path, CHAT_DATABASE=postgres_url) as second_url,
    ):
        first, second = await open_device(first_url), await open_device(second_url)
        await submit_credentials(first, user, PASSWORD)
        await expect(first.locator("main .notice")).to_contain_text("Scripted model")
        await second.context.add_cookies(await first.context.cookies())
        await second.reload()
        await send_message(first, "long")
        await second.get_by_role("link", name="Untitled chat").click()
        await expect(second.locator(".streaming")).to_contain_text("Paragraph 1 of 50.")
        await get_button(second, "Stop").click()
        await expect(first.locator("article").last).to_contain_text("Interrupted")

        await send_message(second, "Hello")
        await expect(first.get_by_role("heading")).to_have_text("long")
        await expect(first.locator("article").last).to_contain_text("Regenerate this reply, or edit")
        assert (tmp_path / "chat.secret").stat().st_mode & 0o777 == 0o600
        assert not (tmp_path / "chat.db").exists()
    await expect(first.get_by_text("Live updates are disconnected.")).to_be_visible()
