"""Sends each Locust process's token counts to the process that displays the statistics."""

import sys
from typing import cast

import gevent
from locust import events
from locust.env import Environment
from locust.rpc import Message
from locust.runners import LocalRunner, MasterRunner, WorkerRunner

from batchscope_loadtest.locust.token_meter import (
    StatisticsEntry,
    ThroughputLog,
    TokenCounter,
    TokenReport,
)

ALL_USERS_ENTRY_NAME = "all users"
THROUGHPUT_UNIT = "tokens/s"
REPORT_INTERVAL_SECONDS = 1
TOKEN_MESSAGE_TYPE = "tokens"


def format_entry_name(name: str, simulated: bool) -> str:
    """Label simulated results. Entry names are the only custom text in all of Locust's outputs."""
    return f"{name} (simulated)" if simulated else name


def start_token_reporting(runner: LocalRunner | WorkerRunner, token_counter: TokenCounter) -> None:
    """Send the reports of `token_counter` periodically, and when a test stops.

    They are custom messages because a quitting master does not wait for Locust's own last report.
    """

    def send_report(**_: object) -> None:
        data = (token_counter.flush_report(), token_counter.is_simulated)
        # Locust's annotation says dict, but any serializable value works.
        runner.send_message(TOKEN_MESSAGE_TYPE, data)  # type: ignore[arg-type]

    def send_reports_periodically() -> None:
        while True:
            gevent.sleep(REPORT_INTERVAL_SECONDS)
            send_report()

    events.test_stopping.add_listener(send_report)
    events.test_stop.add_listener(send_report)
    gevent.spawn(send_reports_periodically)


class ThroughputAggregator:
    """Maintains the `all users` statistics entry, and prints the token total at exit."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.throughput_log: ThroughputLog | None = None
        self.is_simulated = False
        runner = cast(LocalRunner | MasterRunner, environment.runner)
        # A master logs a second only after every worker has had time to report it.
        self.delay_seconds = 2 * REPORT_INTERVAL_SECONDS if isinstance(runner, MasterRunner) else 0

        runner.register_message(TOKEN_MESSAGE_TYPE, self.on_token_message)
        events.test_start.add_listener(self.on_test_start)
        events.reset_stats.add_listener(self.on_reset_stats)
        if environment.reset_stats:
            events.spawning_complete.add_listener(self.on_reset_stats)
        events.test_stopping.add_listener(self.on_test_stopping)
        events.quit.add_listener(self.print_total)

    def on_test_start(self, **_: object) -> None:
        self.throughput_log = ThroughputLog()
        self.is_simulated = False

    def on_test_stopping(self, **_: object) -> None:
        if self.throughput_log:
            self.throughput_log.mark_stopped()

    def on_reset_stats(self, **_: object) -> None:
        is_test_running = self.throughput_log and not self.throughput_log.is_stopped
        self.throughput_log = ThroughputLog() if is_test_running else None

    def on_token_message(self, msg: Message, **_: object) -> None:
        token_report, simulated = msg.data
        self.record_token_report(token_report, simulated)

    def record_token_report(self, token_report: TokenReport, simulated: bool) -> None:
        if not self.throughput_log:
            return
        stats = self.environment.stats
        if token_report and simulated and not self.is_simulated:
            # The entry's name changes, so write the earlier seconds again under the new name.
            stats.entries.pop((ALL_USERS_ENTRY_NAME, THROUGHPUT_UNIT), None)
            self.is_simulated = True
            self.throughput_log.is_stale = True
        self.throughput_log.add_report(token_report)
        entry_name = format_entry_name(ALL_USERS_ENTRY_NAME, self.is_simulated)
        # Locust's annotation says that samples are ints, but floats work.
        entry = cast(StatisticsEntry, stats.get(entry_name, THROUGHPUT_UNIT))
        self.throughput_log.write_to_entry(entry, self.delay_seconds)

    def print_total(self, **_: object) -> None:
        if not self.throughput_log or not self.throughput_log.elapsed_seconds:
            return
        output_tokens = round(sum(self.throughput_log.tokens_by_second.values()))
        throughput = output_tokens / self.throughput_log.elapsed_seconds
        suffix = ", simulated" if self.is_simulated else ""
        print(
            f"Output tokens: {output_tokens} ({throughput:.1f} {THROUGHPUT_UNIT}{suffix})",
            file=sys.stderr,
        )
