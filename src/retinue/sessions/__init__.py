"""Where journals are kept. To keep them somewhere new, implement `Store`."""

from retinue.sessions.feed import Feed
from retinue.sessions.items import Signal
from retinue.sessions.memory import MemoryStore
from retinue.sessions.service import SessionService
from retinue.sessions.session import Session
from retinue.sessions.store import Batch, Header, Item, Lease, Selection, SharedChanged, Store
from retinue.sessions.usage import UsageTotal

__all__ = [
    "Batch",
    "Feed",
    "Header",
    "Item",
    "Lease",
    "MemoryStore",
    "Selection",
    "Session",
    "SessionService",
    "SharedChanged",
    "Signal",
    "Store",
    "UsageTotal",
]
