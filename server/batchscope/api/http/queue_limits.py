"""Backpressure: limits on the sequences and prompt tokens that the server has accepted."""

from dataclasses import dataclass

from batchscope.api.http.errors import ApiError

HEADROOM_DIVISOR = 16


@dataclass
class QueueQuota:
    """The queue's capacity and usage in one unit, such as sequences or prompt tokens."""

    capacity: int
    unit: str  # for error messages
    used_count: int = 0

    def validate_capacity(self, requested_count: int) -> None:
        """Raises a 400 error if `requested_count` can never fit, and a 429 if it does not fit now.

        So that smaller requests still fit, a request that joins a non-empty queue must leave
        headroom: `requested_count - 1` or `capacity // HEADROOM_DIVISOR`, whichever is less.
        """
        if requested_count > self.capacity:
            raise ApiError(
                f"This request has {requested_count} {self.unit}, "
                f"and the queue holds {self.capacity}. Split it."
            )
        headroom = 0
        if self.used_count:
            headroom = min(requested_count - 1, self.capacity // HEADROOM_DIVISOR)
        if self.used_count + requested_count + headroom > self.capacity:
            raise ApiError(
                f"The queue is full: {self.used_count} of its {self.capacity} {self.unit} "
                f"are taken, and this request has {requested_count}. Try again.",
                status_code=429,
            )
