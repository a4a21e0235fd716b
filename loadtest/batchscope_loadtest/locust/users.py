"""Locust users that time streamed responses. Locust's own timer would stop at the headers."""

import argparse
import functools
import logging
import ssl
import sys
import time
from collections.abc import Iterator
from typing import Any, cast

import flask
import gevent.pool
import requests
import urllib3
from locust import LoadTestShape, User, events, task
from locust.env import Environment
from locust.runners import LocalRunner, MasterRunner, WorkerRunner
from locust.web import WebUI

from batchscope_client import ClientError
from batchscope_client.endpoint import (
    CONNECT_TIMEOUT_SECONDS,
    READ_TIMEOUT_SECONDS,
    RESPONSE_TIMEOUT_SECONDS,
    ApiEndpoint,
    describe_connection_failure,
    get_request_path,
)
from batchscope_client.stream import ResponseStream
from batchscope_loadtest.locust.aggregation import (
    ThroughputAggregator,
    format_entry_name,
    start_token_reporting,
)
from batchscope_loadtest.locust.options import (
    add_options,
    clear_load_config_cache,
    read_load_config,
)
from batchscope_loadtest.locust.token_meter import TokenCounter
from batchscope_loadtest.sweep.results import SIMULATED_NOTICE
from batchscope_loadtest.workloads.traffic import ERROR_BACKOFF_SECONDS
from batchscope_loadtest.workloads.workload import generate_poisson_arrivals

USER_COUNT_STEPS = (1, 2, 4, 8, 16, 32, 64)
READ_BUFFER_BYTES = 65536

events.init_command_line_parser.add_listener(add_options)
token_counter = TokenCounter()
warn_once = functools.cache(logging.warning)


class DoublingLoadShape(LoadTestShape):
    """Runs each user count of `USER_COUNT_STEPS` for `step_seconds`."""

    def __init__(self, step_seconds: float) -> None:
        super().__init__()
        self.step_seconds = step_seconds

    def tick(self) -> tuple[int, float] | None:
        """Return the user count and the spawn rate, or None to end the test."""
        step_index = int(self.get_run_time() / self.step_seconds)
        if step_index >= len(USER_COUNT_STEPS):
            return None
        spawn_rate = USER_COUNT_STEPS[-1]
        return USER_COUNT_STEPS[step_index], spawn_rate


def validate_options(options: dict[str, Any]) -> None:
    """Raise `ClientError` for an invalid URL, API key or workload, and log workload warnings."""
    ApiEndpoint(options["host"] or StreamingUser.host, options["api_key"])
    for warning in read_load_config(options).workload.warnings:
        warn_once(warning)


@events.init.add_listener
def initialize_environment(
    environment: Environment, web_ui: WebUI | None = None, **_: object
) -> None:
    options = cast(argparse.Namespace, environment.parsed_options)
    try:
        validate_options(vars(options))
    except ClientError as error:
        sys.exit(str(error))
    runner = environment.runner
    if options.step_seconds > 0:
        environment.shape_class = DoublingLoadShape(options.step_seconds)
        environment.shape_class.runner = runner
    if web_ui:
        install_form_validation(web_ui, options)
    if not isinstance(runner, WorkerRunner):
        ThroughputAggregator(environment)
    if not isinstance(runner, MasterRunner):
        start_token_reporting(cast(LocalRunner | WorkerRunner, runner), token_counter)
    events.test_start.add_listener(lambda **_: clear_load_config_cache())


def install_form_validation(web_ui: WebUI, options: argparse.Namespace) -> None:
    """Reject an invalid start form with a JSON response that the web UI displays.

    An event listener cannot do this, because Locust starts a test even if a listener raises.
    """

    @web_ui.auth_required_if_enabled
    def validate_form() -> flask.Response | None:
        clear_load_config_cache()
        try:
            validate_options(vars(options) | flask.request.form.to_dict())
        except ClientError as error:
            return flask.jsonify(success=False, message=str(error))
        return None

    app = cast(flask.Flask, web_ui.app)
    app.before_request(
        lambda: validate_form() if flask.request.endpoint == "locust.swarm" else None
    )


class StreamingUser(User):
    """Sends requests in a closed loop, or in an open loop with --poisson-rate."""

    host = "http://127.0.0.1:8000"

    def on_start(self) -> None:
        self.options = vars(self.environment.parsed_options)
        # The (host, API key, model) for which `discover_api` last succeeded
        self.endpoint_settings: tuple[str, ...] = ()
        self.session = requests.Session()
        self.session.trust_env = False
        # Trust the same certificates as `sweep`, including those in SSL_CERT_FILE.
        verify_paths = ssl.get_default_verify_paths()
        self.session.verify = verify_paths.cafile or verify_paths.capath or True
        self.open_requests = gevent.pool.Group()
        self.think_seconds = 0.0
        self.request_rate = 0.0  # 0 in a closed loop
        self.next_arrival_time = 0.0
        self.arrival_times: Iterator[float] = iter(())

    def on_stop(self) -> None:
        self.open_requests.join(timeout=self.environment.stop_timeout or 0)
        self.open_requests.kill()

    def wait_time(self) -> float:
        """Return the seconds for which Locust sleeps before it runs the task again."""
        if not self.request_rate:
            return self.think_seconds
        self.next_arrival_time = next(self.arrival_times)
        return max(0, self.next_arrival_time - time.perf_counter())

    @task
    def complete(self) -> None:
        """Send one completion request. Locust's reports show this task's name."""
        try:
            workload, self.think_seconds, request_rate = read_load_config(self.options)
            self.discover_api()
        except ClientError as error:
            self.request_rate = 0
            stream = ResponseStream()
            stream.close(str(error))
            self.record_request_stats(stream)
            return
        if request_rate != self.request_rate:  # restart the schedule, and wait for its first time
            self.request_rate = request_rate
            self.arrival_times = generate_poisson_arrivals(request_rate)
        elif request_rate:
            stream = ResponseStream(arrival_time=self.next_arrival_time)
            self.open_requests.spawn(self.send_request, workload.generate_request(), stream)
        else:
            self.send_request(workload.generate_request(), ResponseStream())

    def discover_api(self) -> None:
        """Set `self.endpoint`, unless the host, the API key and the model are unchanged."""
        settings = (self.host or StreamingUser.host, self.options["api_key"], self.options["model"])
        if settings == self.endpoint_settings:
            return
        endpoint = ApiEndpoint(*settings)
        self.endpoint = endpoint
        # Header values are bytes, because `requests` would encode a str as Latin-1.
        self.session.headers = {
            "Connection": "close",
            **{name: value.encode() for name, value in endpoint.headers.items()},
        }
        status_codes = []
        for base_url in endpoint.base_urls:
            url = endpoint.build_url(base_url, "/models")
            try:
                response = self.session.get(url, timeout=RESPONSE_TIMEOUT_SECONDS)
            except requests.RequestException as error:
                raise endpoint.make_connection_error(error) from None
            if endpoint.try_load_model_list(base_url, response.content):
                break
            status_codes.append(response.status_code)
        else:
            endpoint.handle_missing_model_list(status_codes)
        self.endpoint_settings = settings

    def send_request(self, body: dict[str, Any], stream: ResponseStream) -> None:
        endpoint = self.endpoint
        timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
        try:
            for base_url in endpoint.base_urls:
                url = endpoint.build_url(base_url, get_request_path(body))
                payload = endpoint.build_payload(body)
                with self.session.post(url, json=payload, stream=True, timeout=timeout) as response:
                    if endpoint.confirm_base_url(base_url, response.status_code):
                        self.read_response(response, stream)
                        break
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            stream.close(describe_connection_failure(error))
        finally:
            token_counter.finalize_stream(stream)
        self.record_request_stats(stream)

    def read_response(self, response: requests.Response, stream: ResponseStream) -> None:
        if response.status_code != 200:
            stream.record_http_error(response.status_code, response.content)
            return
        while not stream.is_done:
            # `iter_content` would wait for the end of a response without chunked encoding.
            data = response.raw.read1(READ_BUFFER_BYTES, decode_content=True)
            if not data:
                break
            token_counter.feed_stream(stream, data)
        stream.close()

    def record_request_stats(self, stream: ResponseStream) -> None:
        """Report the closed `stream` to Locust, and back off if it failed."""
        simulated = token_counter.is_simulated
        if simulated:
            warn_once(SIMULATED_NOTICE)
        if stream.error:
            latency_seconds = time.perf_counter() - stream.arrival_time
        else:
            latency_seconds = stream.e2e_latency_seconds
        self.environment.events.request.fire(
            request_type="ms",
            name=format_entry_name("end to end", simulated),
            response_time=1e3 * latency_seconds,
            response_length=0 if stream.error else stream.output_tokens,
            exception=ClientError(stream.error) if stream.error else None,
        )
        if stream.error:
            gevent.sleep(ERROR_BACKOFF_SECONDS)
            return
        if not stream.reported_output_tokens:
            warn_once("The server sends no usage, so chunks are counted as tokens.")

        # Log directly to the entries, so that Locust's aggregated row counts each request once.
        def log_sample(name: str, unit: str, value: float) -> None:
            self.environment.stats.get(format_entry_name(name, simulated), unit).log(value, 0)

        log_sample("time to first token", "ms", 1e3 * stream.ttft_seconds)
        if tpot_seconds := stream.tpot_seconds:
            log_sample("time per token", "ms", 1e3 * tpot_seconds)
            log_sample("one user", "tokens/s", 1 / tpot_seconds)
