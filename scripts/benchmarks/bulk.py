"""Loading a whole thread, and saving a history that a client sends again with one new message."""

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from scripts.benchmarks.driver_baseline import measure_driver_baseline
from scripts.benchmarks.harness import (
    BACKENDS,
    describe_baseline,
    get_sqlite_path,
    measure_medians,
    print_table,
)
from scripts.benchmarks.paired import measure_pairs, record_paired_goal
from scripts.benchmarks.peer_sessions import open_peer_store
from scripts.benchmarks.workloads import generate_tool_rounds, generate_transcript
from threadstore import Store

LOAD_GOAL, LOAD_TARGET_RATIO = "Load 5,000 messages", 2


async def measure_paired_loads(session, backend):
    transcript = generate_tool_rounds(session.scale_size(5000))
    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        thread, peer_session = store.thread("t"), await create_peer_session("t")
        await thread.append(*transcript)
        await peer_session.add_items(transcript)
        return await measure_pairs(lambda _: thread.load(), lambda _: peer_session.get_items(), 100)


async def measure_load(session, backend):
    transcript = generate_transcript(session.scale_size(5000))

    async def prepare_load(store):
        await store.thread("t").append(*transcript)
        return store.thread("t").load

    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
    ):
        load_thread, peer_session = await prepare_load(store), await create_peer_session("t")
        await peer_session.add_items(transcript)
        medians = await measure_medians({"threadstore": load_thread, "peer": peer_session.get_items}, 100)
    threadstore_ms, peer_ms = medians.values()
    baseline_ms = await measure_driver_baseline(session, backend, prepare_load, 20)
    ratio, note = peer_ms / threadstore_ms, describe_baseline(peer_ms, baseline_ms)
    cause = "The rest is parsing."
    if backend == "SQLite":
        cause += " It overlaps the reading only if it gets a second core."
    session.record_minimum_goal(LOAD_GOAL, backend, ratio, LOAD_TARGET_RATIO, note, cause)
    result = await measure_paired_loads(session, backend)
    record_paired_goal(session, LOAD_GOAL, backend, result, LOAD_TARGET_RATIO, cause)
    return [backend, threadstore_ms, peer_ms, baseline_ms, f"{ratio:.1f}x"]


async def measure_save(session, backend):
    transcript, graph_url = generate_transcript(session.scale_size(1000)), session.create_database(backend)

    async def prepare_save(store):
        thread, messages = store.thread("t"), list(transcript)
        await thread.save(messages)

        async def save_with_new_message():
            messages.append(transcript[0])
            await thread.save(messages)

        return save_with_new_message

    saver_class = AsyncSqliteSaver if backend == "SQLite" else AsyncPostgresSaver
    async with (
        Store(session.create_database(backend)) as store,
        open_peer_store(session.create_database(backend)) as create_peer_session,
        saver_class.from_conn_string(get_sqlite_path(graph_url)) as saver,
    ):
        await saver.setup()
        builder = StateGraph(MessagesState).add_node("model", lambda state: {}).add_edge(START, "model")
        graph, config = builder.compile(checkpointer=saver), {"configurable": {"thread_id": "t"}}
        save_thread = await prepare_save(store)
        peer_session, peer_items = await create_peer_session("t"), list(transcript)
        await peer_session.add_items(peer_items)
        await graph.aupdate_state(config, {"messages": transcript}, "model")

        async def replace_peer_items():
            peer_items.append(transcript[0])
            await peer_session.clear_session()
            await peer_session.add_items(peer_items)

        async def update_graph_state():
            await graph.aupdate_state(config, {"messages": [transcript[0]]}, "model")

        medians = await measure_medians(
            {
                "threadstore": save_thread,
                "clear and add-all": replace_peer_items,
                "LangGraph": update_graph_state,
            },
            40,
        )
    baseline_ms = await measure_driver_baseline(session, backend, prepare_save, 40)
    ratio_cells = []
    for peer_name, target in (("clear and add-all", 5), ("LangGraph", 2)):
        goal = f"Save 1,000 messages again, against {peer_name}"
        ratio = medians[peer_name] / medians["threadstore"]
        note = describe_baseline(medians[peer_name], baseline_ms)
        session.record_minimum_goal(
            goal, backend, ratio, target, note, "The rest is hashing every message sent."
        )
        ratio_cells.append(f"{ratio:.1f}x")
    return [backend, *medians.values(), baseline_ms, *ratio_cells]


async def run_benchmark(session):
    header = ["Database", "Ours", "Peer", "Floor", "Ratio"]
    rows = [await measure_load(session, backend) for backend in BACKENDS]
    print_table("Load 5,000 messages, median ms", header, rows)

    header = ["Database", "Ours", "Peer, clear and add all", "LangGraph update"]
    header += ["Floor", "vs peer", "vs LangGraph"]
    rows = [await measure_save(session, backend) for backend in BACKENDS]
    print_table("Save 1,000 messages again with one new, median ms", header, rows)
