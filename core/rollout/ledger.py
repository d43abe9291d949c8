"""The ledger: caches a run's results, records their actual cost and enforces the budget."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache
from typing import TypeVar, cast
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from si2ca.core.errors import BadInput, BudgetExceededError
from si2ca.core.interfaces.usage import Usage
from si2ca.core.store import Store

T = TypeVar("T")

_get_type_adapter = cache(TypeAdapter)


class Ledger(ABC):
    """A cache of JSON records that admits a request only if its maximum cost fits the budget."""

    @abstractmethod
    def lock_key(self, key: str) -> AbstractAsyncContextManager[None]:
        """Return the lock for computing `key`, so that two episodes never both pay for it."""

    @abstractmethod
    async def get_record(self, key: str) -> str | None:
        """Return the record stored under `key`, or None."""

    @abstractmethod
    async def put_records(
        self, records: Mapping[str, str], usage_by_purpose: Mapping[str, Usage] = {}
    ) -> None:
        """Store `records`, and atomically add their cost to the run's totals."""

    @abstractmethod
    def reserve_budget(
        self, get_upper_bound: Callable[[], Usage]
    ) -> AbstractAsyncContextManager[None]:
        """Return a context that reserves a request's maximum usage while it is in flight.

        Entering it waits until other reservations leave enough budget. It raises
        `BudgetExceededError` if the request does not fit even with no other reservation.
        """

    async def get_or_compute(
        self,
        key: str,
        value_type: type[T],
        compute: Callable[[], Awaitable[T]],
        is_cacheable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Return the value cached under `key`, or call `compute`, and cache a cacheable result."""
        adapter: TypeAdapter[T] = _get_type_adapter(cast(Hashable, value_type))
        async with self.lock_key(key):
            if record := await self.get_record(key):
                return adapter.validate_json(record)
            value = await compute()
            if is_cacheable(value):
                record = adapter.dump_json(value, exclude_defaults=True).decode()
                await self.put_records({key: record})
            return value


class StoreLedger(Ledger):
    """A ledger that is backed by the store of a run directory.

    Set `commit` to false only if the caller writes to `store` after each sample, before it awaits.
    """

    def __init__(
        self,
        store: Store,
        budget_tokens: int | None = None,
        budget_money: float | None = None,
        *,
        commit: bool = True,
    ) -> None:
        self.spent = store.get_spent_usage()
        self._store = store
        self._commit = commit
        self._budget_tokens = budget_tokens
        self._budget_money = budget_money
        self._reservations: list[Usage] = []
        self._reservation_released = asyncio.Event()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock_key(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def get_record(self, key: str) -> str | None:
        return self._store.get_record(key)

    async def put_records(
        self, records: Mapping[str, str], usage_by_purpose: Mapping[str, Usage] = {}
    ) -> None:
        totals = {
            purpose: self.spent.get(purpose, Usage()) + usage
            for purpose, usage in usage_by_purpose.items()
        }
        self._store.put_records(records, totals, commit=self._commit)
        self.spent |= totals

    @asynccontextmanager
    async def reserve_budget(self, get_upper_bound: Callable[[], Usage]) -> AsyncIterator[None]:
        if self._budget_tokens is None and self._budget_money is None:
            yield
            return
        reservation = get_upper_bound()
        while message := self._check_budget(reservation):
            if not self._reservations:
                raise BudgetExceededError(message)
            self._reservation_released.clear()
            await self._reservation_released.wait()
        self._reservations.append(reservation)
        try:
            yield
        finally:
            self._reservations.remove(reservation)
            self._reservation_released.set()

    def _check_budget(self, reservation: Usage) -> str | None:
        """Return an error message if `reservation` does not fit the budget, otherwise None."""
        total = sum([*self.spent.values(), *self._reservations], reservation)
        if self._budget_tokens is not None and total.tokens > self._budget_tokens:
            return (
                f"the next request could use {reservation.tokens:,} tokens and exceed the budget "
                f"of {self._budget_tokens:,}; raise --budget-tokens to continue"
            )
        if self._budget_money is not None:
            if total.money is None:
                raise BadInput("--budget-money needs the model's price; use --budget-tokens")
            if total.money > self._budget_money:
                return (
                    f"the next request could exceed the budget of ${self._budget_money:g}; "
                    "raise --budget-money to continue"
                )
        return None
