"""How soon the inspector paints messages, and its longest task, with a huge thread and a huge message.

`threadstore serve` runs in its own process, on SQLite. The goals apply to a first visit, which has an
empty browser cache.
"""

import shutil
import statistics

from playwright.async_api import async_playwright, expect

from scripts.benchmarks.call_fixture import MAX_TOKENS
from scripts.benchmarks.harness import print_table
from scripts.benchmarks.workloads import append_from_pool
from tests.support.servers import run_serve_process
from threadstore import Compactor, Store

LOAD_COUNT = 3
TIMEOUT_MS = 60_000
MAX_FIRST_PAINT_MS = 300
MAX_TASK_MS = 200
# A task that is posted from an animation frame callback runs after that frame is painted.
OBSERVER_SCRIPT = """
window.longestTask = 0;
new PerformanceObserver((list) => {
  longestTask = Math.max(longestTask, ...list.getEntries().map((entry) => entry.duration));
}).observe({ type: "longtask", buffered: true });
window.messagesPainted = new Promise((resolve) => {
  new MutationObserver((_, observer) => {
    if (!document.querySelector("#transcript .message")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  }).observe(document, { childList: true, subtree: true });
});
"""
COUNT_REQUESTS = """(endTime) => performance.getEntriesByType("resource")
  .filter((entry) => entry.transferSize > 0 && entry.startTime < endTime).length"""


async def scroll_in_steps(locator, step_pixels):
    for _ in range(10):
        await locator.evaluate("(element, step) => { element.scrollTop += step }", step_pixels)
        await locator.page.wait_for_timeout(50)


async def browse_long_thread(page, message_count):
    await page.get_by_label("Go to #").fill(str(message_count // 2))
    await page.keyboard.press("Enter")
    await expect(page.locator(".highlighted")).to_be_visible(timeout=TIMEOUT_MS)
    await scroll_in_steps(page.locator("#transcript"), -1500)


async def expand_huge_message(page, _):
    await page.locator("#transcript").get_by_role("button", name="Show all").click()
    await scroll_in_steps(page.locator("#transcript .long"), 40_000)
    await page.locator("#transcript .message").hover()
    await page.get_by_role("button", name="Versions of #1").click()
    await scroll_in_steps(page.locator("#versions .long"), 40_000)


async def measure_paint(page, url):
    """Return the milliseconds until messages are painted, and the number of requests sent by then."""
    await page.goto(url)
    paint_ms = await page.evaluate("messagesPainted")
    return float(paint_ms), await page.evaluate(COUNT_REQUESTS, paint_ms)


async def measure_load(browser, url, interact, message_count):
    """Return the paint time and request count of a first and a later visit, and the longest task."""
    async with await browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = await context.new_page()
        await page.add_init_script(OBSERVER_SCRIPT)
        first_visit = await measure_paint(page, url)
        for selector in ("#view .message", "#chart .transcript"):
            await expect(page.locator(selector).first).to_be_attached(timeout=TIMEOUT_MS)
        await interact(page, message_count)
        longest_task_ms = await page.evaluate("longestTask")
        await page.goto("about:blank")
        return *first_visit, *await measure_paint(page, url), longest_task_ms


async def run_benchmark(session):
    message_count, character_count = session.scale_size(100_000), session.scale_size(2_000_000)
    database_url = session.create_database("SQLite")
    async with Store(database_url) as store:
        long_thread = store.thread("long")
        await append_from_pool(lambda batch: long_thread.append(*batch), message_count)
        await long_thread.fork("uncompacted")
        await Compactor(MAX_TOKENS).context(long_thread)
        await store.thread("huge").append({"role": "user", "content": "many words" * (character_count // 10)})
        await store.search("words")  # Otherwise the server builds the index during the measurement.
    cases = (
        (f"{message_count:,} messages", "long", browse_long_thread),
        (f"{message_count:,} messages, never compacted", "uncompacted", browse_long_thread),
        (f"A message of {character_count:,} characters", "huge", expand_huge_message),
    )
    rows = []
    with run_serve_process("--db", database_url, THREADSTORE_TOKEN="t") as server:
        async with (
            async_playwright() as playwright,
            await playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
        ):
            for name, thread_id, interact in cases:
                url = f"{server.url}/#token=t&thread={thread_id}"
                loads = [await measure_load(browser, url, interact, message_count) for _ in range(LOAD_COUNT)]
                *columns, longest_tasks = zip(*loads, strict=True)
                medians, task_ms = list(map(statistics.median, columns)), float(max(longest_tasks))
                rows.append([name, *medians, task_ms])
                for goal, value, target in (
                    ("messages painted", medians[0], MAX_FIRST_PAINT_MS),
                    ("longest task", task_ms, MAX_TASK_MS),
                ):
                    session.record_maximum_goal(f"Inspector, {goal} (ms): {name}", "SQLite", value, target)
    header = [
        "Thread",
        "Messages painted (ms)",
        "Requests",
        "Later visit (ms)",
        "Requests",
        "Longest task (ms, 0 if under 50)",
    ]
    print_table("The inspector in Chromium", header, rows)
