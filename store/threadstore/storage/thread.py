"""`Thread`, the public handle on one thread. Its methods are defined by topic, in its base classes."""

from threadstore.storage.changes.methods import ThreadWatchMethods
from threadstore.storage.metadata import Metadata
from threadstore.storage.methods.branches import BranchMethods
from threadstore.storage.methods.destruction import ThreadDestructionMethods
from threadstore.storage.methods.edits import EditMethods
from threadstore.storage.methods.listing import ThreadInfoMethods
from threadstore.storage.methods.transcript import TranscriptMethods
from threadstore.storage.runs.methods import RunMethods
from threadstore.storage.search.methods import ThreadSearchMethods
from threadstore.storage.windows import WindowMethods


class Thread(
    TranscriptMethods,
    BranchMethods,
    WindowMethods,
    EditMethods,
    ThreadInfoMethods,
    ThreadSearchMethods,
    ThreadDestructionMethods,
    RunMethods,
    ThreadWatchMethods,
):
    """A handle on one thread, from `store.thread(id)`. It does no I/O until used: the first write creates it.

    In addition to the errors that it lists, every method that accesses the database can raise `Unavailable`,
    and every method that decodes stored rows can raise `CorruptData`.
    """

    def __repr__(self) -> str:
        return f"Thread({self.id!r}{f', owner={self.owner!r}' if self.owner else ''})"

    @property
    def metadata(self) -> Metadata:
        """The metadata of this thread, including its checkpoints. It is deleted with the thread."""
        return Metadata(self._database, self._key)
