"""Read metadata keys without their values, by prefix or from a list. Each query is an index lookup."""

from sqlalchemy import ClauseElement, literal_column, select

from threadstore.database.protocol import Reader
from threadstore.database.statements import UnnestList, bind_parameter, match_thread
from threadstore.database.tables import metadata
from threadstore.storage.headers import ThreadKey

_MAX_CHARACTER = "\U0010ffff"

_SELECT_KEYS = select(metadata.c.key).where(
    match_thread(metadata), metadata.c.namespace == bind_parameter("namespace")
)
_SELECT_IN_RANGE = _SELECT_KEYS.where(
    metadata.c.key > bind_parameter("after"), metadata.c.key < bind_parameter("before")
)
_SELECT_LAST_IN_RANGE = _SELECT_IN_RANGE.order_by(metadata.c.key.desc()).limit(literal_column("1"))
# One subquery per key, because given a list PostgreSQL may read the whole namespace. A missing key is NULL.
_listed_key = UnnestList(bind_parameter("keys")).table_valued("value", name="value").c.value
_SELECT_IN_LIST = select(
    _SELECT_KEYS.where(metadata.c.key == _listed_key).correlate(_listed_key.table).scalar_subquery()
).select_from(_listed_key.table)


class MetadataKeyReader:
    """The keys of one scope's metadata. With no `reader`, there are none."""

    def __init__(self, reader: Reader | None, scope: ThreadKey) -> None:
        self._reader = reader
        self._scope = scope

    async def read_keys(self, namespace: str, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`, sorted."""
        parameters = {"after": prefix, "before": prefix + _MAX_CHARACTER}
        return sorted(await self._fetch_keys(_SELECT_IN_RANGE, namespace, **parameters))

    async def read_last_key(self, namespace: str, prefix: str) -> str | None:
        """Return the highest key that starts with `prefix`."""
        parameters = {"after": prefix, "before": prefix + _MAX_CHARACTER}
        return next(iter(await self._fetch_keys(_SELECT_LAST_IN_RANGE, namespace, **parameters)), None)

    async def filter_keys(self, namespace: str, keys: list[str]) -> list[str]:
        """Return those of `keys` that exist."""
        return await self._fetch_keys(_SELECT_IN_LIST, namespace, keys=keys) if keys else []

    async def _fetch_keys(self, statement: ClauseElement, namespace: str, **parameters: object) -> list[str]:
        if self._reader is None:
            return []
        rows = await self._reader.fetch_rows(statement, {**self._scope, "namespace": namespace, **parameters})
        return [key for (key,) in rows if isinstance(key, str)]
