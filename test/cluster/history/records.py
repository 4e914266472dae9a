"""What clients asked and were told. Times come from the one monotonic clock that they share."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

COLUMNS = "tenant, stream, stream_version, tenant_offset, event_id, data, append_id"

# An event's type and its one tag are its stream's name. The inline projection takes this type.
INLINE_STREAM = "d"


class Event(NamedTuple):
    tenant: str
    stream: str
    version: int
    offset: int
    event_id: object
    data: dict
    append_id: str


class Outcome(enum.Enum):
    UNKNOWN = "unknown"
    ACKNOWLEDGED = "acknowledged"
    REFUSED = "refused"
    ROLLED_BACK = "rolled back"


@dataclass
class Command:
    """One append, over all its attempts."""

    tenant: str
    stream: str
    expected: int | None            # None: any version
    append_id: str
    size: int
    writes_row: bool                # its transaction also writes a row of the application
    started: float
    queued: bool = False            # by append_on_commit
    outcome: Outcome = Outcome.UNKNOWN
    finished: float | None = None   # the first acknowledgement
    answers: list[tuple[list[Event], bool]] = field(default_factory=list)   # and: was it a replay?

    def payloads(self):
        return [{"command": self.append_id, "n": n} for n in range(self.size)]


@dataclass
class Read:
    """A page of a tenant's log or, if a stream is named, of that stream."""

    tenant: str
    stream: str | None
    after: int
    limit: int
    events: list[Event]
    started: float
    finished: float
    current: bool = True            # False on a standby, which may lag


@dataclass
class Progress:
    """A checkpoint and its tenant's head, in one snapshot after a recovery."""

    tenant: str
    name: str
    checkpoint: int
    head: int


@dataclass
class History:
    commands: list[Command] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    consumed: list[Event] = field(default_factory=list)     # by the external consumer


@dataclass
class Stored:
    """The database after the last recovery, once the projections have caught up."""

    events: list[Event]
    found: dict[str, list[Event]]               # the same events, by each other way to them
    tagged: list[tuple[str, str, int]]          # tenant, tag, offset
    rows: set[str]                              # the append ids in the application's table
    projected: list[tuple[str, int, object]]    # tenant, offset, event id, in the order handled
    inlined: list[tuple[str, int, object]]      # the same, by the inline projection
    consumer_checkpoints: dict[str, int]
