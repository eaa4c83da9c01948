"""The metadata namespaces that threadstore reserves, and their policies. The names are stored."""

from typing import NamedTuple

CHECKPOINTS = "threadstore.checkpoints"
"""The latest compaction checkpoints, by budget and strategy key."""
RETAINED_CHECKPOINTS = "threadstore.retained"
"""The checkpoints of every branch, by budget, strategy key and covered range."""
COMPACTIONS = "threadstore.compactions"
"""Records of recent compactions."""
CALIBRATIONS = "threadstore.models"
"""Token calibration and the inferred context limit, by model."""
ISSUED_VIEWS = "threadstore.views"
"""Fingerprints of the views given to callers, so that `save` can reject a view."""
LEASES = "threadstore.leases"
"""Cross-process compaction leases, by strategy key."""
REPLY_FINGERPRINTS = "threadstore.replies"
"""Fingerprints of the replies that 0.1.0's chat endpoint stored. They complete its tombstones."""
COMPLETED_REQUESTS = "threadstore.answered"
"""The requests with an Idempotency-Key that 0.1.0's chat endpoint completed."""
GENERATED_TITLES = "threadstore.titles"
"""The ids of the messages that a title was generated from, by the title's hash."""
REDACTIONS = "threadstore.redactions"
"""The hashes of the recall results that an erase redacted, so that a later write cannot restore them."""
DESTROYED_IDS = "threadstore.destroyed"
"""The hashed ids of messages that lost content without a tombstone, so that an erase also covers them."""
QUOTED_IDS = "threadstore.quoted"
"""The messages that `RecallTool(store)` has quoted, in their thread's metadata and in the owner's."""


class NamespacePolicy(NamedTuple):
    copy_on_fork: bool = False
    delete_on_erase: bool = False
    """Entries can quote messages."""
    rebuildable: bool = False
    """Entries are derived from the transcript, so `verify` may delete a corrupt one."""


_POLICIES = {
    CHECKPOINTS: NamespacePolicy(copy_on_fork=True, delete_on_erase=True, rebuildable=True),
    RETAINED_CHECKPOINTS: NamespacePolicy(copy_on_fork=True, delete_on_erase=True, rebuildable=True),
    COMPACTIONS: NamespacePolicy(delete_on_erase=True, rebuildable=True),
    CALIBRATIONS: NamespacePolicy(copy_on_fork=True, rebuildable=True),
    ISSUED_VIEWS: NamespacePolicy(copy_on_fork=True, rebuildable=True),
    REDACTIONS: NamespacePolicy(copy_on_fork=True),
    DESTROYED_IDS: NamespacePolicy(copy_on_fork=True),
    GENERATED_TITLES: NamespacePolicy(copy_on_fork=True),
    LEASES: NamespacePolicy(),
    REPLY_FINGERPRINTS: NamespacePolicy(),
    COMPLETED_REQUESTS: NamespacePolicy(),
}

COPIED_ON_FORK = tuple(name for name, policy in _POLICIES.items() if policy.copy_on_fork)
DELETED_ON_ERASE = tuple(name for name, policy in _POLICIES.items() if policy.delete_on_erase)
REBUILDABLE = tuple(name for name, policy in _POLICIES.items() if policy.rebuildable)
