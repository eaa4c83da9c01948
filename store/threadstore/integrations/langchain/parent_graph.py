"""Record the owner of a parent graph's state, which every run on one `thread_id` passes to the agent.

The agent's own state starts empty in each of those runs, so the record is in the checkpointer: under the same
`thread_id`, in a namespace of its own. Deleting the graph's checkpoints deletes the record.
"""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from threadstore import Thread
from threadstore.integrations.langchain.conversion import serialize_messages
from threadstore.integrations.langchain.loaded_checkpoint import LoadedCheckpoint
from threadstore.integrations.langchain.sync_record import MessageId, SyncState, require_owner

_NAMESPACE = "threadstore_owner"


async def claim_parent_state(
    thread: Thread, checkpoint: LoadedCheckpoint, messages: Sequence[BaseMessage]
) -> set[MessageId]:
    """Return the ids of those `messages` that a refused run of another owner left in the parent's state.

    Raises:
        InvalidArgument: Another owner was the first to use the `thread_id`.
    """
    claims = await _read_claims(checkpoint)
    if not claims:
        # Runs from before claims were recorded have their owner in the agent's own checkpoints.
        first_owner = await checkpoint.find_first_owner(thread.owner, all_namespaces=True)
        await _write_claim(checkpoint, first_owner, set())
        claims = await _read_claims(checkpoint)  # Of two concurrent first claims, the older one holds.
    owner, _ = claims[0]
    refused_ids = {message_id for _, message_ids in claims for message_id in message_ids}
    if owner != thread.owner and (new_ids := {message.id for message in messages} - refused_ids):
        await _write_claim(checkpoint, thread.owner, new_ids)
    require_owner(thread, SyncState(owner))

    # The refused run also had this owner's messages, which are those that the thread has verbatim.
    suspects = serialize_messages([message for message in messages if message.id in refused_ids])
    matches = await thread.match_messages(suspects, partial=True)
    return {message.id for message, match in zip(suspects, matches, strict=True) if not match.is_exact}


async def _read_claims(checkpoint: LoadedCheckpoint) -> list[tuple[str, list[MessageId]]]:
    """Return the owner of each claim, and its message ids if it was refused, oldest first."""
    saved = await checkpoint.list_metadata(_NAMESPACE)
    return [(metadata["owner"], metadata["message_ids"]) for metadata in reversed(saved)]


async def _write_claim(checkpoint: LoadedCheckpoint, owner: str, message_ids: set[MessageId]) -> None:
    await checkpoint.put_metadata(_NAMESPACE, {"owner": owner, "message_ids": list(message_ids)})
