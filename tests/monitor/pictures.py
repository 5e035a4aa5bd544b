"""States made from sightings that a test invents."""

from tepals.monitor.commands import Invitation
from tepals.monitor.report import build_state
from tepals.monitor.sightings import Sighting, Snapshot, claim_of
from tests.records import record_for

INVITATION = Invitation(("/dns4/swarm.example/tcp/1/p2p/Qm1",), private=False)


def seen(peer, start, end, *, rtt=0.01, problem=None, **fields):
    record = record_for(peer, start=start, end=end, **{"throughput": 400.0} | fields)
    return Sighting(record, rtt, problem, claim_of(record))


def snapshot_of(*sightings, at=1e9, connected=True):
    return Snapshot(taken_at=at, sightings=list(sightings), bootstrap_up=[connected])


def state_of(*sightings, at=1e9):
    return build_state(snapshot_of(*sightings, at=at), INVITATION, 3.0)
