"""Checkpoints of every strategy in every format, issued views, calibration and a learned limit."""

from tests.releases.wire_formats import BUILDERS, build_text, find_labels
from threadstore import (
    Compactor,
    Message,
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    strip_media,
    summarize_oldest,
    truncate_large_messages,
)

CHECKPOINTS = "threadstore.checkpoints"
MAX_TOKENS = 700


class CountingSummarizer:
    """Returns a summary that differs on every call, so a recomputed summary cannot match a stored one."""

    def __init__(self, name="Recomputed"):
        self.name = name
        self.call_count = 0

    async def __call__(self, request):
        self.call_count += 1
        return f"{self.name} summary {self.call_count} of {len(request.messages)} messages."


def build_compactors(format_name, summarizer):
    """Return compactors by name. Each has its own checkpoint key, so they share one thread."""

    def replace_oldest(messages, budget):
        return [BUILDERS[format_name].build_message("user", "<custom 0>"), *messages[-5:]]

    summarize = summarize_oldest(summarizer, 200)
    tuned_summarize = summarize_oldest(
        summarizer,
        150,
        summary_role="system",
        instructions="Keep order numbers.",
        max_summary_tokens=80,
        max_input_tokens=9000,
        timeout=30,
    )
    compactors = {
        "summarize": Compactor(MAX_TOKENS, summarize_oldest(summarizer)),
        "summarize_tuned": Compactor(MAX_TOKENS, tuned_summarize, recall=True),
        "evict": Compactor(MAX_TOKENS),
        "compose": Compactor(
            350, compose(strip_media(), clear_tool_results(1), truncate_large_messages(30), summarize)
        ),
        "clear": Compactor(2500, clear_tool_results(1, stub="[cleared]")),
        "custom": Compactor(MAX_TOKENS, replace_oldest, strategy_key="replace-oldest-v1"),
    }
    if format_name != "openai_chat":
        return compactors
    # These differ from the others in their checkpoint key, which does not depend on the format.
    return compactors | {
        "clear_default": Compactor(2500, clear_tool_results()),
        "truncate": Compactor(2500, truncate_large_messages()),
        "strip_media": Compactor(2500, strip_media()),
        "marker_text": Compactor(MAX_TOKENS, evict_oldest(200, marker="{count} are gone.")),
        "marker_function": Compactor(MAX_TOKENS, evict_oldest(marker="{} went.".format), strategy_key="v1"),
        "estimator": Compactor(
            MAX_TOKENS, summarize, estimate_tokens=lambda message: len(str(message)) // 4, strategy_key="v1"
        ),
        "for_model": Compactor.for_model(1000, 200, summarize),
    }


def build_transcript(builder):
    """Return a transcript with a pin, an image, thinking, an abandoned call and large tool results."""
    messages = [
        builder.build_message("system", "<system 0> Be brief."),
        Message(builder.build_message("user", "<pinned 0> My order number is 7731."), pinned=True),
        builder.build_message("assistant", "<answer 0>"),
        builder.build_image_request("<image 0>"),
        *builder.build_tool_call("abandoned", "<thinking 0>"),
    ]
    for turn, result_length in enumerate((70, 50, 3), 1):
        messages += [
            builder.build_message("user", build_text("question", turn)),
            *builder.build_tool_call(f"call{turn}", f"<thinking {turn}>"),
            builder.build_tool_result(f"call{turn}", build_text("result", turn, result_length)),
            builder.build_message("assistant", build_text("answer", turn)),
        ]
    return [*messages, builder.build_message("user", build_text("question", 4))]


def build_oversized_transcript(builder):
    """Return a tool round whose thinking exceeds the budget, so that the view renders it as text."""
    return [
        builder.build_message("user", build_text("question", 1)),
        *builder.build_tool_call("call1", build_text("thinking", 1, 60)),
        builder.build_tool_result("call1", build_text("result", 1)),
    ]


def assign_ids(messages):
    envelopes = [message if isinstance(message, Message) else Message(message) for message in messages]
    return [Message(each.data, f"m{index}", each.pinned) for index, each in enumerate(envelopes)]


def build_plain_turns(start, stop, repeat_count=3):
    return [
        {"role": role, "content": build_text(kind, turn, repeat_count)}
        for turn in range(start, stop)
        for role, kind in (("user", "question"), ("assistant", "answer"))
    ]


def list_cases(store, summarizer):
    """Yield `(name, thread, compactor, builder)` for each stored checkpoint."""
    for format_name, builder in BUILDERS.items():
        thread = store.thread(f"compacted-{format_name}")
        for name, compactor in build_compactors(format_name, summarizer).items():
            yield f"{format_name}/{name}", thread, compactor, builder
        yield f"{format_name}/as_text", store.thread(f"oversized-{format_name}"), Compactor(250), builder
    plain_builder = BUILDERS["openai_chat"]
    for thread_id in ("resummarized", "resummarized-fork", "manual", "long-request", "failed-summary"):
        yield thread_id, store.thread(thread_id), Compactor(300, summarize_oldest(summarizer)), plain_builder


async def populate_compaction(store):
    """Write the threads and their checkpoints, and return views that clients would hold, by thread id."""
    summarizer = CountingSummarizer("Stored")
    for format_name, builder in BUILDERS.items():
        await store.thread(f"compacted-{format_name}").append(*assign_ids(build_transcript(builder)))
        await store.thread(f"oversized-{format_name}").append(
            *assign_ids(build_oversized_transcript(builder))
        )
    await populate_summary_variants(store, summarizer)
    await populate_calibration(store, summarizer)

    views = {}
    for name, thread, compactor, _ in list_cases(store, summarizer):
        views[name] = await compactor.context(thread)
        if not (views[name].compaction or views[name].from_checkpoint):
            await compactor.compact(thread)
    return {
        "compacted-openai_chat": views["openai_chat/marker_text"].messages,
        "thinking-dropped": await issue_view_without_notes(store.thread("thinking-dropped")),
    }


async def issue_view_without_notes(thread):
    """Return a view that only lacks thinking, so that it is recorded by a hash of all its messages."""
    builder = BUILDERS["anthropic"]
    await thread.append(
        builder.build_message("user", "<question 1>"),
        *builder.build_tool_call("call1", build_text("thinking", 1, 60)),
        builder.build_tool_result("call1", "<result 1>"),
        builder.build_message("assistant", "<answer 1>"),
        builder.build_message("user", "<question 2>"),
    )
    return (await Compactor(250, strip_media()).context(thread)).messages


async def populate_summary_variants(store, summarizer):
    compactor = Compactor(300, summarize_oldest(summarizer))
    thread = store.thread("resummarized")
    for start in (0, 8):
        await thread.append(*build_plain_turns(start, start + 8))
        await compactor.context(thread)
    await thread.fork("resummarized-fork")

    await store.thread("manual").append(*build_plain_turns(0, 5))
    await compactor.compact(store.thread("manual"), instructions="Keep order numbers.")

    long_request = {"role": "user", "content": build_text("question", 2, 70)}
    await store.thread("long-request").append(*build_plain_turns(0, 2), long_request)

    # The summarizer fails, and its lease is stored again as if its process had died.
    failed_thread, leases = store.thread("failed-summary"), {}

    async def fail_summary(request):
        leases.update(await failed_thread.metadata.items("threadstore.leases"))
        raise RuntimeError("The model is unavailable.")

    await failed_thread.append(*build_plain_turns(0, 8))
    await Compactor(300, summarize_oldest(fail_summary)).context(failed_thread)
    [(key, lease)] = leases.items()
    await failed_thread.metadata.set("threadstore.leases", key, lease | {"until": lease["until"] - 3600})


async def populate_calibration(store, summarizer):
    thread, compactor = store.thread("calibrated"), Compactor(5000)
    await thread.append(*build_plain_turns(0, 2))
    for options in ({"model": "dense"}, {}):
        view = await compactor.context(thread, **options)
        await compactor.report_usage(view, view.tokens * 2)

    async def send_messages(messages):
        if (token_count := sum(map(estimate_tokens, messages))) > 400:
            raise RuntimeError(f"prompt is too long: {token_count} tokens > 400 maximum")

    await store.thread("overflowed").append(*build_plain_turns(0, 12))
    compactor = Compactor(None, summarize_oldest(summarizer), model="small")
    await compactor.call(store.thread("overflowed"), send_messages)


def describe_view(view):
    """Return what a view covers and keeps, without the wording or the position of the library's notes."""
    return {
        "from_checkpoint": view.from_checkpoint,
        "summary": view.summary,
        "summary_is_sent": view.summary is not None and view.summary in str(view.messages),
        "visibility": ",".join(view.visibility()),
        "labels": ",".join(find_labels(view.messages)),
    }


async def read_views(store, summarizer):
    views, threads = {}, {}
    for name, thread, compactor, _ in list_cases(store, summarizer):
        views[name] = describe_view(await compactor.context(thread))
        threads[thread.id] = thread
    for thread_id, thread in threads.items():
        views[f"{thread_id}/last_view"] = describe_view(await Compactor.last_view(thread))
    return views


async def run_next_turns(store, summarizer):
    """Append one reply and one question to each compacted thread, and describe the next views."""
    views = {}
    for name, thread, compactor, builder in list_cases(store, summarizer):
        # The ids make the append a no-op for the thread's other compactors.
        await thread.append(
            Message(builder.build_message("assistant", "<answer 99>"), "next-answer"),
            Message(builder.build_message("user", "<question 99>"), "next-question"),
        )
        views[name] = describe_view(await compactor.context(thread))
    return views


async def read_calibration(store, summarizer):
    """Return the budgets and predictions that depend on stored usage reports and on a learned limit."""
    thread, compactor, results = store.thread("calibrated"), Compactor(5000), {}
    for name, options in {"named": {"model": "dense"}, "unnamed": {}, "unused": {"model": "other"}}.items():
        view = await compactor.context(thread, **options)
        results[name] = {"budget": view.budget, "tokens": view.tokens}

    # A much larger report is compared with the stored one to tell the ratio from the overhead.
    await thread.append(*build_plain_turns(2, 4, repeat_count=60))
    await compactor.report_usage(await compactor.context(thread, model="dense"), 3000)
    results["recalibrated"] = {"budget": (await compactor.context(thread, model="dense")).budget}

    compactor = Compactor(None, summarize_oldest(summarizer), model="small")
    view = await compactor.context(store.thread("overflowed"))
    results["learned_limit"] = {"budget": view.budget, **describe_view(view)}
    return results
