"""A Ray Serve router that sends each request to the replica with the fewest ongoing requests.

Ray's default router counts a request only once the request has been sent, and then overwrites its
counts with queue lengths that are already stale, so it sends most of a burst to a single replica.
This router counts a request as soon as a replica is chosen for it.
"""

import random
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica


class LeastRequestsRouter(RequestRouter):
    # Ray skips a replica that does not report its queue length within this deadline. A replica that
    # is merely busy often misses Ray's default of 0.1 s.
    queue_len_response_deadline_s = 2.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.request_counts: Counter[ReplicaID] = Counter()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Returns one rank for each replica, least loaded first. Ties are broken at random."""
        ranked_replicas = sorted(
            candidate_replicas,
            key=lambda replica: (self.request_counts[replica.replica_id], random.random()),
        )
        if ranked_replicas and pending_request:
            # Without backoff, Ray would retry in a busy loop while every replica is full.
            pending_request.routing_context.should_backoff = True
            # This count is provisional, and is undone when routing ends. `on_send_request` counts
            # the request for the replica that actually receives it.
            replica_id = ranked_replicas[0].replica_id
            self._update_request_count(replica_id, delta=1)
            pending_request.future.add_done_callback(
                lambda _: self._update_request_count(replica_id, delta=-1)
            )
        return [[replica] for replica in ranked_replicas]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._update_request_count(replica_id, delta=1)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._update_request_count(replica_id, delta=-1)

    def _update_request_count(self, replica_id: ReplicaID, delta: int) -> None:
        self.request_counts[replica_id] += delta
        if self.request_counts[replica_id] <= 0:
            del self.request_counts[replica_id]
