"""Proxies for the classes and objects of the peer process.

The solution must neither receive the expected value of a comparison nor decide its result. A proxy
therefore forwards a binary operator only if the other operand is also a proxy, or if the tests
refer to the proxy's class by name.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any, Callable

from si2ca.core.verifier.value_types import CONTAINER_ADAPTERS, get_type_name

if TYPE_CHECKING:
    from si2ca.core.verifier.rpc import RpcEndpoint


def _make_dunder_names(names: str, prefix: str = "") -> frozenset[str]:
    return frozenset(f"__{prefix}{name}__" for name in names.split())


_ARITHMETIC_NAMES = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_COMPARISON_METHODS = _make_dunder_names("eq lt le gt ge")
_REFLECTED_METHODS = _make_dunder_names(_ARITHMETIC_NAMES, "r")
_BINARY_METHODS = (
    _COMPARISON_METHODS
    | _REFLECTED_METHODS
    | _make_dunder_names(_ARITHMETIC_NAMES)
    | {"__contains__"}
)
SPECIAL_METHODS = (
    _BINARY_METHODS
    | _make_dunder_names(_ARITHMETIC_NAMES, "i")
    | _make_dunder_names(
        "repr str format bytes hash bool len iter next reversed getitem setitem delitem call enter "
        "exit neg pos abs invert int float complex index round floor ceil trunc fspath"
    )
)
IMMUTABLE_TYPES = (int, float, complex, str, bytes, tuple, frozenset)
_FORWARDED_DUNDER_ATTRIBUTES = _make_dunder_names("dict doc name qualname wrapped members")
_PREDICATE_METHODS = frozenset({"startswith", "endswith", "issubset", "issuperset", "isdisjoint"})
# A proxy of one of these reports the local class as its `__class__`, so that `isinstance` works.
_EMULATED_CLASS_NAMES = frozenset(
    {"re.Match", "re.Pattern", *(f"builtins.{n}" for n in ("map", "filter", "zip", "enumerate"))}
)


def _get_endpoint(cls: type) -> RpcEndpoint:
    if "__endpoint__" not in vars(cls):
        raise TypeError("tests cannot subclass a class of the solution")
    endpoint: RpcEndpoint = vars(cls)["__endpoint__"]
    return endpoint


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _make_forwarding_method(name: str) -> Callable[..., Any]:
    def forward_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        endpoint = _get_endpoint(self if isinstance(self, RemoteProxyType) else type(self))
        if name == "__exit__":
            args = (*args[:2], None)
        return endpoint.send_request("special", self, name, args, tuple(kwargs.items()))

    return forward_call


class RemoteProxyType(type):
    """The metaclass of proxy classes."""

    __call__ = _make_forwarding_method("__call__")
    __iter__ = _make_forwarding_method("__iter__")
    __len__ = _make_forwarding_method("__len__")
    __getitem__ = _make_forwarding_method("__getitem__")

    def __bool__(cls) -> bool:
        return True

    def __getattr__(cls, name: str) -> Any:
        if _is_dunder(name) and name not in _FORWARDED_DUNDER_ATTRIBUTES:
            raise AttributeError(name)
        return _get_endpoint(cls).send_request("get", cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        _get_endpoint(cls).send_request("set", cls, name, value)


# Python quotes this name in type errors about a proxy class, which become verdict details.
RemoteProxyType.__name__ = "Mirror"


def _get_local_base(cls: type) -> Any:
    """Return the first class in the MRO of `cls` that is not a proxy class."""
    return next(base for base in cls.__mro__ if not isinstance(base, RemoteProxyType))


def _get_attribute(self: Any, name: str) -> Any:
    cls = type(self)
    local_base, endpoint = _get_local_base(cls), _get_endpoint(cls)
    if name == "__class__":
        return vars(cls)["__emulated_class__"] or cls
    is_forwarded = name in _FORWARDED_DUNDER_ATTRIBUTES and (
        endpoint.is_guarded or name == "__name__"
    )
    if not is_forwarded and (_is_dunder(name) or hasattr(local_base, name)):
        return local_base.__getattribute__(self, name)
    if name in _PREDICATE_METHODS and not endpoint.may_send_operand(cls, name):
        return getattr(_fetch_data(self), name)
    return endpoint.send_request("get", self, name)


def _set_attribute(self: Any, name: str, value: Any) -> None:
    if _is_dunder(name):
        _get_local_base(type(self)).__setattr__(self, name, value)
    else:
        _send_request(self, "set", name, value)


def _send_request(proxy: Any, operation: str, *arguments: Any) -> Any:
    return _get_endpoint(type(proxy)).send_request(operation, proxy, *arguments)


def _fetch_data(proxy: Any) -> Any:
    """Return the contents of the object behind `proxy` as a built-in type, or None."""
    local_base = _get_local_base(type(proxy))
    if local_base in IMMUTABLE_TYPES:
        return get_base_value(proxy, local_base)
    data = _send_request(proxy, "data")
    return None if isinstance(type(data), RemoteProxyType) else data


def _make_binary_method(name: str) -> Callable[[Any, Any], Any]:
    forward_call = _make_forwarding_method(name)

    def apply_operator(self: Any, other: Any) -> Any:
        cls, endpoint = type(self), _get_endpoint(type(self))
        if isinstance(type(other), RemoteProxyType):
            is_related = isinstance(other, cls) or isinstance(self, type(other))
            may_forward = is_related or name not in _COMPARISON_METHODS
        else:
            may_forward = name not in _COMPARISON_METHODS and endpoint.may_send_operand(cls, name)
        if may_forward or not endpoint.is_guarded:
            result = forward_call(self, other)
            matched = result is not NotImplemented and name in ("__eq__", "__contains__") and result
            if matched and endpoint.is_guarded and _send_request(self, "is_always_true", name):
                return False
            return result
        data = _fetch_data(self)
        if name == "__contains__":
            return other in (iter(self) if data is None else data)
        if data is None:
            return NotImplemented
        if name in _REFLECTED_METHODS:
            return getattr(operator, f"__{name[3:]}")(other, data)
        return getattr(operator, name)(data, other)

    return apply_operator


def _is_not_equal(self: Any, other: Any) -> Any:
    is_equal = self.__eq__(other)
    return is_equal if is_equal is NotImplemented else not is_equal


_PROXY_METHODS = {
    name: _make_binary_method(name) if name in _BINARY_METHODS else _make_forwarding_method(name)
    for name in SPECIAL_METHODS
}
_COMMON_METHODS = {
    "__getattribute__": _get_attribute,
    "__setattr__": _set_attribute,
    "__delattr__": lambda self, name: _send_request(self, "delete", name),
    "__ne__": _is_not_equal,
    "__copy__": lambda self: _send_request(self, "copy", False),
    "__deepcopy__": lambda self, memo: _send_request(self, "copy", True),
}


def list_special_methods(cls: type) -> list[str]:
    """List the special methods that a proxy of `cls` needs. A `-` prefix means "set to None"."""
    methods: dict[str, Any] = {"__repr__": True}
    for base in reversed(cls.__mro__):
        if base is not object and base not in IMMUTABLE_TYPES:
            names = SPECIAL_METHODS.intersection(vars(base))
            methods.update((name, vars(base)[name]) for name in names)
    return [name if method is not None else f"-{name}" for name, method in methods.items()]


def create_proxy_class(
    endpoint: RpcEndpoint, qualified_name: str, bases: list[type], methods: list[str]
) -> RemoteProxyType:
    """Create the proxy of a remote class. `methods` is the result of `list_special_methods`."""
    module, _, name = qualified_name.rpartition(".")
    local_class = getattr(sys.modules.get(module), name, None) if module != "__main__" else None
    emulated_classes = [local_class] if qualified_name in _EMULATED_CLASS_NAMES else []
    emulated_classes += [
        base
        for base in bases
        if get_type_name(base) in CONTAINER_ADAPTERS and not isinstance(base, RemoteProxyType)
    ]
    emulated_classes += [
        vars(base)["__emulated_class__"] for base in bases if isinstance(base, RemoteProxyType)
    ]
    proxy_bases = [
        base
        for base in bases
        if isinstance(base, RemoteProxyType) or base in IMMUTABLE_TYPES or is_exception_class(base)
    ]
    if isinstance(local_class, type) and issubclass(local_class, Exception):
        # Subclass the local exception, so that `except json.JSONDecodeError` catches the proxy.
        proxy_bases = [*(b for b in proxy_bases if isinstance(b, RemoteProxyType)), local_class]
    members: dict[str, Any] = dict(_COMMON_METHODS, __endpoint__=endpoint, __module__=module)
    members["__emulated_class__"] = next(filter(None, emulated_classes), None)
    for method in methods:
        if method.lstrip("-") in SPECIAL_METHODS:
            members[method.lstrip("-")] = _PROXY_METHODS.get(method)
    return RemoteProxyType(name, tuple(proxy_bases), members)


def create_proxy_instance(cls: RemoteProxyType, base_value: Any) -> Any:
    """Instantiate `cls`. `base_value` is its immutable value, an exception's `args`, or None."""
    local_base = _get_local_base(cls)
    if local_base in IMMUTABLE_TYPES:
        return local_base.__new__(cls, base_value)
    if not is_exception_class(local_base):
        return object.__new__(cls)  # type: ignore[arg-type]
    builtin_base: Any = next(base for base in local_base.__mro__ if base.__module__ == "builtins")
    error = builtin_base.__new__(cls, *base_value)
    builtin_base.__init__(error, *base_value)
    return error


def is_exception_class(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, BaseException)


def get_base_value(value: Any, base: Any) -> Any:
    """Convert `value` to its immutable base class, without calling any overridden method."""
    if base in (tuple, frozenset):
        return base(base.__iter__(value))
    return base(*base.__getnewargs__(value))


def to_builtin_collection(value: Any) -> Any:
    """Return the standard collection that represents `value` in comparisons, or None."""
    if isinstance(value, (Mapping, Set)):
        return dict(value.items()) if isinstance(value, Mapping) else set(value)
    for base in type(value).__mro__:
        if get_type_name(base) in ("builtins.list", "collections.UserList"):
            return list(value)
        if get_type_name(base) in ("builtins.bytearray", "collections.deque"):
            return base(value)
        if get_type_name(base) == "collections.UserString":
            return str(value)
    return None
