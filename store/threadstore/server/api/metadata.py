"""Routes for metadata: JSON values by namespace and key, for an owner and for a thread."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import HTTPException
from msgspec import UNSET

from threadstore import Conflict, NotFound, Store, Thread
from threadstore.messages.serialization import Json
from threadstore.server.api.routing import LimitQuery, RouteRegistry
from threadstore.server.api.schemas import RequestBody


class NewValue(RequestBody):
    value: Any
    expected: Any = UNSET


@dataclass
class MetadataValue:
    value: Any


@dataclass
class MetadataPage:
    items: Json
    next: str | None


@dataclass
class NamespaceList:
    namespaces: list[str]


def _reject_reserved_namespace(namespace: str) -> None:
    # A client that could write a checkpoint could change the model's input without creating a revision.
    if namespace.startswith("threadstore."):
        raise HTTPException(
            403, f"The namespace {namespace!r:.80} is reserved by threadstore, and is read-only."
        )


def add_routes(routes: RouteRegistry) -> None:
    _add_scope_routes(routes, "/metadata", routes.store, "metadata")
    _add_scope_routes(routes, "/threads/{thread_id}/metadata", routes.thread, "thread_metadata")


def _add_scope_routes(routes: RouteRegistry, path: str, scope_dependency: Any, resource_name: str) -> None:
    """Add routes under `path` for the metadata of the store or thread that `scope_dependency` returns."""

    @routes.add("GET", path, name=f"list_{resource_name}_namespaces")
    async def list_namespaces(scope: Annotated[Store | Thread, scope_dependency]) -> NamespaceList:
        """List the namespaces that contain a value."""
        return NamespaceList(await scope.metadata.namespaces())

    @routes.add("GET", path + "/{namespace}", name=f"list_{resource_name}")
    async def list_values(
        scope: Annotated[Store | Thread, scope_dependency],
        namespace: str,
        after: str | None = None,
        limit: LimitQuery = 100,
    ) -> MetadataPage:
        """List a namespace's values in key order. For the next page, pass `next` as `after`."""
        items = list((await scope.metadata.items(namespace, after=after, limit=limit + 1)).items())
        page = dict(items[:limit])
        return MetadataPage(page, next(reversed(page)) if len(items) > limit else None)

    @routes.add("GET", path + "/{namespace}/{key}", name=f"get_{resource_name}")
    async def get_value(
        scope: Annotated[Store | Thread, scope_dependency], namespace: str, key: str
    ) -> MetadataValue:
        """Return the value of a key."""
        if (value := await scope.metadata.get(namespace, key)) is None:
            raise NotFound(f"There is no metadata value for namespace {namespace!r} and key {key!r}.")
        return MetadataValue(value)

    @routes.add("PUT", path + "/{namespace}/{key}", status=204, name=f"set_{resource_name}")
    async def set_value(
        scope: Annotated[Store | Thread, scope_dependency], namespace: str, key: str, body: NewValue
    ) -> None:
        """Set the value of a key. With `expected`, this is a compare-and-set. Null means no value."""
        _reject_reserved_namespace(namespace)
        if body.expected is UNSET:
            await scope.metadata.set(namespace, key, body.value)
        elif not await scope.metadata.compare_and_set(namespace, key, body.expected, body.value):
            raise Conflict(
                f"The metadata value for namespace {namespace!r} and key {key!r} does not equal `expected`. "
                "GET the current value and retry."
            )

    @routes.add("DELETE", path + "/{namespace}/{key}", status=204, name=f"delete_{resource_name}")
    async def delete_value(
        scope: Annotated[Store | Thread, scope_dependency], namespace: str, key: str
    ) -> None:
        """Delete the value of a key."""
        _reject_reserved_namespace(namespace)
        await scope.metadata.delete(namespace, key)
