"""Reading a database's URL without ever showing its password."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from retinue.kernel import UsageError

POOL_SIZE = 10
# An @, ? or = out of place would make libpq take part of a password for a name, and print it.
SHAPE = re.compile(
    r"postgres(?:ql)?://(?P<place>(?:[^@/?:=]*(?::[^@/?]*)?@)?[^@?=]*)(?:\?(?P<query>[^@]*))?",
    re.IGNORECASE,
)
DEFAULTS = {
    "fallback_application_name": "retinue",
    "connect_timeout": "10",
    # A connection that only listens would never notice that its server has vanished.
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "5",
}


@dataclass(frozen=True)
class Address:
    location: str
    pool_size: int
    parameters: dict[str, Any] = field(repr=False)


def parse(url: str) -> Address:
    parts = SHAPE.fullmatch(url) if isinstance(url, str) and url.isprintable() else None
    if parts is None:
        raise _malformed()
    pairs = [pair for pair in (parts["query"] or "").split("&") if pair]
    sizes = [pair for pair in pairs if pair.startswith("pool_size=")]
    size = sizes[-1].removeprefix("pool_size=") if sizes else str(POOL_SIZE)
    if not (re.fullmatch("[0-9]{1,4}", size) and 3 <= int(size) <= 1000):
        raise UsageError("The URL's pool_size is out of range. Give a number from 3 to 1000.")
    query = "&".join(pair for pair in pairs if pair not in sizes)
    given: dict[str, Any] | None = None
    with suppress(psycopg.Error, ValueError):  # libpq's own words quote the URL.
        given = conninfo_to_dict(f"postgresql://{parts['place']}?{query}")
    if given is None or not re.fullmatch("[0-9]{0,5}(,[0-9]{0,5})*", given.get("port", "")):
        raise _malformed()
    host, port = given.get("host", given.get("hostaddr", "")), given.get("port", "5432")
    name = given.get("dbname", given.get("user", ""))
    service = f"?service={given['service']}" if "service" in given else ""
    parameters = DEFAULTS | given | {"client_encoding": "UTF8"}
    return Address(f"postgresql://{host}:{port}/{name}{service}", int(size), parameters)


def _malformed() -> UsageError:
    return UsageError(
        "The PostgreSQL URL is malformed or has an unknown parameter. It is not shown, as it may "
        "hold a password. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode "
        "any @ / ? & = % or space within a part: %40 for @."
    )
