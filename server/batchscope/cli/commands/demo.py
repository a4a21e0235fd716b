"""`batchscope demo`: runs the server, a first comparison, and the live page's load generator."""

import asyncio
import os
import sys
import threading
import webbrowser
from typing import TYPE_CHECKING

from batchscope.cli.commands.serve import run_server
from batchscope.cli.output import print_table, print_text
from batchscope.settings import Settings

if TYPE_CHECKING:
    from fastapi import FastAPI

    from batchscope.demo.controller import DemoController

MEASUREMENT_SECONDS = 4
COMPARISON_HEADERS = [
    "Users",
    "Tokens/s",
    "Per user",
    "Step ms",
    "FLOPs/byte",
    "$/M tokens",
    "Limit",
]


def run_demo(settings: Settings, open_browser: bool) -> None:
    async def run_controller(app: "FastAPI", url: str) -> None:
        from batchscope.demo.controller import SYNTHETIC_PROMPTS_NOTICE, DemoController, router

        controller = DemoController(app, url)
        app.state.demo = controller
        app.include_router(router)
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(controller.run())
            verb = "Simulating" if settings.simulate else "Measuring"
            print_text(f"\n{verb} 1 user and then 64 through HTTP ...")
            error_message = await compare_user_counts(
                controller, is_price_assumed=settings.usd_per_hour is None
            )
            if error_message:
                error_message = f"The first comparison failed: {error_message}"
                print_text(error_message)
            elif settings.simulate:
                print_text("These figures are simulated.")
            elif settings.draft:
                print_text(SYNTHETIC_PROMPTS_NOTICE)
            controller.enable_controls(error_message)
            print_text(f"The live page is at {url} (Ctrl-C stops the server).")
            if open_browser:
                open_in_browser(url)

    run_server(settings, background_task_factory=run_controller)


async def compare_user_counts(controller: "DemoController", is_price_assumed: bool) -> str:
    """Measure 1 and 64 users, and print the comparison. Return an error message, or "" if none."""
    rows = []
    for user_count in (1, 64):
        result = await controller.measure_load(user_count, MEASUREMENT_SECONDS)
        sweep_run = result.sweep_run
        if not sweep_run:
            return result.error
        [row] = sweep_run.rows
        if row.errors or not row.tokens_per_s:  # the row does not represent `user_count` users
            error_notes = [note for note in row.notes if "errors" in note]
            return "; ".join(error_notes) if error_notes else "no tokens came"
        rows.append(row)
    print_table(
        COMPARISON_HEADERS,
        (
            [
                row.users,
                row.tokens_per_s,
                row.tokens_per_s_per_user,
                row.server.step_ms,
                row.server.flops_per_byte,
                row.usd_per_million_tokens,
                row.server.bottleneck,
            ]
            for row in rows
            if row.server
        ),
    )
    assert sweep_run
    single_user_row, batched_row = rows
    throughput_ratio = batched_row.tokens_per_s / single_user_row.tokens_per_s
    price_source = "assumed" if is_price_assumed else "given"
    print_text(
        f"64 users get {throughput_ratio:.1f} times the tokens of one ({sweep_run.workload}). "
        "FLOPs and bytes are counted from shapes; "
        f"${sweep_run.usd_per_hour:.2f} an hour is {price_source}."
    )
    return ""


def open_in_browser(url: str) -> None:
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
