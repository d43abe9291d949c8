"""Serializes objects between the tests and the solution as JSON, so that decoding runs no code.

Immutable data is copied. A mutable container is copied too, and the two copies are synchronized.
Any other object stays in its process, and the peer gets a proxy.
"""

from __future__ import annotations

import sys
import types
from operator import is_
from typing import TYPE_CHECKING, Any, Generator

from si2ca.core.verifier import proxies
from si2ca.core.verifier.value_types import (
    CONTAINER_ADAPTERS,
    PRIMITIVE_TYPES,
    VALUE_CONVERTERS,
    ContainerAdapter,
    get_shared_type,
    get_type_key,
    get_type_name,
    has_same_items,
)

if TYPE_CHECKING:
    from si2ca.core.verifier.rpc import RpcEndpoint

# Synchronization costs time on every call, so it is limited to this many items between calls.
_MAX_SYNCHRONIZED_ITEMS = 4000
_CONTAINER_OVERHEAD_ITEMS = 20
# A longer list of primitives counts as this many items, because `has_same_items` is so fast.
_LONG_LIST_ITEMS = 1000
_INTERPRETER_TYPES = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
# These appear in the `repr` of a returned generator or coroutine, and so in verdict details.
_GENERATOR_QUALNAME = "Codec._generator.<locals>.relay"
_COROUTINE_QUALNAME = "Codec._coroutine.<locals>.relay"


class ObjectCodec:
    """One endpoint's table of the objects that have been exchanged, each under an integer handle.

    The tester allocates even handles, and the solution allocates odd ones.
    """

    def __init__(self, endpoint: RpcEndpoint) -> None:
        self.exported: dict[int, Any] = {}
        """The local objects that the peer may operate on, by handle."""
        self.snapshots: dict[int, tuple[ContainerAdapter, list[Any]]] = {}
        """The items of each synchronized container at the last message, by handle."""
        self._endpoint = endpoint
        self._next_handle = 0 if endpoint.is_guarded else 1
        self._objects: dict[int, Any] = {}
        self._handles: dict[int, int] = {}
        self._long_flat_lists: set[int] = set()

    def get_handle(self, value: Any) -> int:
        return self._handles[id(value)]

    def export_object(self, value: Any) -> int:
        """Let the peer operate on `value`, and return its handle."""
        handle = self._allocate_handle(value)
        self.exported[handle] = value
        return handle

    def encode_object(self, value: Any) -> Any:
        """Convert `value` to a JSON primitive, or to a list that starts with a type tag."""
        cls = type(value)
        if cls in PRIMITIVE_TYPES and (cls is not int or value.bit_length() < 4096):
            return value
        if cls is tuple:
            return ["tuple", self._encode_items(value)]
        if issubclass(cls, type) and get_shared_type(get_type_name(value)) is value:
            return ["type", get_type_name(value)]
        if id(value) in self._handles:
            return ["seen", self.get_handle(value)]
        if cls is types.FunctionType and not value.__dict__:
            return ["function", self.export_object(value), value.__name__, value.__doc__]
        type_key = "builtins.list" if cls is list else get_type_key(value)
        if type_key in VALUE_CONVERTERS:
            return ["value", type_key, self._encode_items(VALUE_CONVERTERS[type_key][0](value))]
        if type_key in CONTAINER_ADAPTERS:
            adapter = CONTAINER_ADAPTERS[type_key]
            handle = self._allocate_handle(value)
            arguments = self._encode_items(adapter.get_arguments(value))
            items = adapter.get_items(value)
            self._take_snapshot(handle, adapter, items)
            return ["container", handle, type_key, arguments, self._encode_items(items)]
        if self._endpoint.is_guarded and isinstance(value, _INTERPRETER_TYPES):
            raise TypeError(f"a {cls.__name__} of the tests cannot be passed to the solution")
        return self._encode_class(value) if issubclass(cls, type) else self._encode_instance(value)

    def decode_object(self, encoded: Any) -> Any:
        """Invert the peer's `encode_object`."""
        if type(encoded) is list:
            return _DECODERS[encoded[0]](self, *encoded[1:])
        if type(encoded) is dict:
            raise TypeError("expected a primitive or a tagged list, got a JSON object")
        return encoded

    def collect_changes(self) -> list[Any]:
        """Return the handle and new items of each synchronized container that changed locally."""
        changes = []
        for handle, (adapter, snapshot) in list(self.snapshots.items()):
            if handle in self._long_flat_lists and has_same_items(self._objects[handle], snapshot):
                continue
            items = adapter.get_items(self._objects[handle])
            same = items == snapshot if adapter.boxes_items else all(map(is_, items, snapshot))
            if not same or len(items) != len(snapshot):
                self._take_snapshot(handle, adapter, items)
                changes.append([handle, self._encode_items(items)])
        return changes

    def apply_changes(self, changes: list[Any]) -> None:
        for handle, items in changes:
            self._fill_container(handle, self.snapshots[handle][0], items)

    def evict_containers(self) -> list[int]:
        """Stop synchronizing unreferenced containers, then the oldest; return their handles."""
        sizes = {
            handle: _LONG_LIST_ITEMS
            if handle in self._long_flat_lists
            else len(items) + _CONTAINER_OVERHEAD_ITEMS
            for handle, (_, items) in self.snapshots.items()
        }
        total_size = sum(sizes.values())
        evicted: dict[int, int] = {}
        for unreferenced_only in (True, False):
            if total_size <= _MAX_SYNCHRONIZED_ITEMS:
                break
            for handle in list(self.snapshots):
                if unreferenced_only:
                    should_evict = (
                        sys.getrefcount(self._objects[handle]) <= 2
                        or sizes[handle] > _MAX_SYNCHRONIZED_ITEMS
                    )
                else:
                    should_evict = total_size > _MAX_SYNCHRONIZED_ITEMS // 2
                if should_evict:
                    total_size -= sizes[handle]
                    evicted[handle] = id(self._objects[handle])
                    self.release_container(handle)
        # A container that still held an evicted one would be sent without that one's changes.
        evicted_ids = set(evicted.values())
        while evicted_ids:
            parents = [
                handle
                for handle, (_, items) in self.snapshots.items()
                if handle not in self._long_flat_lists
                and not evicted_ids.isdisjoint(map(id, items))
            ]
            evicted_ids = {id(self._objects[handle]) for handle in parents}
            for handle in parents:
                evicted[handle] = 0
                self.release_container(handle)
        return list(evicted)

    def release_container(self, handle: int) -> None:
        del self.snapshots[handle], self._handles[id(self._objects.pop(handle))]
        self._long_flat_lists.discard(handle)

    def _take_snapshot(self, handle: int, adapter: ContainerAdapter, items: list[Any]) -> None:
        self.snapshots[handle] = adapter, items
        is_long_list = len(items) > _LONG_LIST_ITEMS and type(self._objects[handle]) is list
        if is_long_list and PRIMITIVE_TYPES.issuperset(map(type, items)):
            self._long_flat_lists.add(handle)
        else:
            self._long_flat_lists.discard(handle)

    def _encode_items(self, values: Any) -> list[Any]:
        if len(values) > 8 and PRIMITIVE_TYPES.issuperset(map(type, values)):
            return list(values)
        encoded = []
        for value in values:  # Before Python 3.12, a comprehension creates a function.
            encoded.append(self.encode_object(value))
        return encoded

    def _decode_items(self, encoded: list[Any]) -> list[Any]:
        if len(encoded) > 8 and PRIMITIVE_TYPES.issuperset(map(type, encoded)):
            return list(encoded)
        values = []
        for item in encoded:
            values.append(item if type(item) in PRIMITIVE_TYPES else self.decode_object(item))
        return values

    def _allocate_handle(self, value: Any) -> int:
        handle, self._next_handle = self._next_handle, self._next_handle + 2
        self._objects[handle], self._handles[id(value)] = value, handle
        return handle

    def _register_peer_handle(self, handle: int, value: Any) -> Any:
        if handle % 2 == self._next_handle % 2 or handle in self._objects:
            raise ValueError(f"handle {handle} is in use or is not one that the peer may allocate")
        self._objects[handle], self._handles[id(value)] = value, handle
        return value

    def _encode_class(self, cls: type) -> list[Any]:
        if id(cls) in self._handles:
            return ["seen", self.get_handle(cls)]
        bases = self._encode_items(cls.__bases__)
        name = f"{cls.__module__}.{cls.__name__}"
        return ["class", self.export_object(cls), name, bases, proxies.list_special_methods(cls)]

    def _encode_instance(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls is types.MethodType and not value.__dict__:
            handle = self.export_object(value)
            return ["function", handle, getattr(value, "__name__", ""), value.__doc__]
        if cls is types.GeneratorType or cls is types.CoroutineType:
            return [cls.__name__, self.export_object(value)]
        base_value = None
        if isinstance(value, BaseException):
            base_value = value.args
            if get_shared_type(get_type_name(cls)) is cls:
                arguments = self._encode_items(value.__reduce__()[1])
                return ["error", get_type_name(cls), arguments, self._allocate_handle(value)]
        for base in proxies.IMMUTABLE_TYPES:
            if issubclass(cls, base):
                base_value = proxies.get_base_value(value, base)
        encoded_class = self._encode_class(cls)
        return ["object", encoded_class, self.encode_object(base_value), self.export_object(value)]

    def _fill_container(self, handle: int, adapter: ContainerAdapter, items: list[Any]) -> None:
        container = self._objects[handle]
        adapter.set_items(container, self._decode_items(items))
        self._take_snapshot(handle, adapter, adapter.get_items(container))

    def _decode_container(
        self, handle: int, type_key: str, arguments: list[Any], items: list[Any]
    ) -> Any:
        adapter = CONTAINER_ADAPTERS[type_key]
        container = adapter.create_empty(get_shared_type(type_key), *self._decode_items(arguments))
        self._register_peer_handle(handle, container)
        self.snapshots[handle] = adapter, []
        self._fill_container(handle, adapter, items)
        return container

    def _decode_value(self, type_key: str, fields: list[Any]) -> Any:
        return VALUE_CONVERTERS[type_key][1](get_shared_type(type_key), *self._decode_items(fields))

    def _decode_class(self, handle: int, name: str, bases: list[Any], methods: list[str]) -> Any:
        cls = proxies.create_proxy_class(self._endpoint, name, self._decode_items(bases), methods)
        return self._register_peer_handle(handle, cls)

    def _decode_instance(self, encoded_class: Any, base_value: Any, handle: int) -> Any:
        cls = self.decode_object(encoded_class)
        if not isinstance(cls, proxies.RemoteProxyType):
            raise TypeError("the class of a remote object is not a proxy class")
        proxy = proxies.create_proxy_instance(cls, self.decode_object(base_value))
        return self._register_peer_handle(handle, proxy)

    def _decode_exception(self, name: str, arguments: list[Any], handle: int) -> Any:
        cls = get_shared_type(name)
        if not issubclass(cls, BaseException):
            raise TypeError(f"{name} is not an exception class")
        return self._register_peer_handle(handle, cls(*self._decode_items(arguments)))

    def _decode_function(self, handle: int, name: str, docstring: Any) -> Any:
        def call_remote(*args: Any, **kwargs: Any) -> Any:
            if not kwargs:
                return self._endpoint.send_request("call", call_remote, *args)
            return self._endpoint.send_request(
                "special", call_remote, "__call__", args, tuple(kwargs.items())
            )

        call_remote.__name__ = call_remote.__qualname__ = name
        call_remote.__doc__ = docstring
        return self._register_peer_handle(handle, call_remote)

    def _decode_generator(self, handle: int) -> Any:
        def iterate_remote() -> Generator[Any, Any, Any]:
            method, argument = "send", None
            while True:
                try:
                    item = self._endpoint.send_request("resume", generator, method, argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    method, argument = "send", (yield item)
                except BaseException as error:
                    if self._endpoint.closed:
                        raise
                    method, argument = "throw", error

        iterate_remote.__qualname__ = _GENERATOR_QUALNAME
        generator = iterate_remote()
        return self._register_peer_handle(handle, generator)

    def _decode_coroutine(self, handle: int) -> Any:
        async def await_remote() -> Any:
            return self._endpoint.send_request("await", coroutine)

        await_remote.__qualname__ = _COROUTINE_QUALNAME
        coroutine = await_remote()
        return self._register_peer_handle(handle, coroutine)


_DECODERS: dict[str, Any] = {
    "tuple": lambda codec, items: tuple(codec._decode_items(items)),
    "type": lambda codec, name: get_shared_type(name),
    "seen": lambda codec, handle: codec._objects[handle],
    "value": ObjectCodec._decode_value,
    "container": ObjectCodec._decode_container,
    "class": ObjectCodec._decode_class,
    "object": ObjectCodec._decode_instance,
    "error": ObjectCodec._decode_exception,
    "function": ObjectCodec._decode_function,
    "generator": ObjectCodec._decode_generator,
    "coroutine": ObjectCodec._decode_coroutine,
}
