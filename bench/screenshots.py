"""Takes the screenshots for the README and docs: `PYTHONPATH=tests python bench/screenshots.py`."""

import time

from playwright.sync_api import sync_playwright

from support.servers import REPOSITORY_ROOT, ServerProcess, require_executable

OUTPUT_DIRECTORY = REPOSITORY_ROOT / "docs/pictures"
STEADY_STATE_SECONDS = 6


def main() -> None:
    flags = ("--simulate", "h100-sxm", "--no-browser")
    with (
        ServerProcess("llama-3.1-8b", *flags, command="demo") as demo,
        sync_playwright() as playwright,
    ):
        demo.wait_for_log("The live page is at")
        browser = playwright.chromium.launch(
            executable_path=require_executable("chromium"), args=["--disable-gpu"]
        )
        page = browser.new_page(viewport={"width": 1440, "height": 1030}, color_scheme="light")
        page.goto(demo.url)

        def run_loads(*user_counts: int) -> None:
            for user_count in user_counts:
                demo.post("/demo", {"users": user_count}).raise_for_status()
                time.sleep(STEADY_STATE_SECONDS)

        def save_chart(file_stem: str, chart_id: str) -> None:
            figure = page.locator(f"figure:has(#{chart_id})")
            figure.screenshot(path=OUTPUT_DIRECTORY / f"{file_stem}.png")

        page.click("#clear")
        run_loads(1)
        save_chart("roofline-1", chart_id="roofline")
        run_loads(16, 128, 64)
        save_chart("roofline-64", chart_id="roofline")
        page.get_by_role("button", name="1 versus 64").click()
        time.sleep(STEADY_STATE_SECONDS + 4)  # the timeline then shows the 64 users arriving
        page.screenshot(path=OUTPUT_DIRECTORY / "page.png")

        page.get_by_role("button", name="KV exhaustion").click()
        time.sleep(2 * STEADY_STATE_SECONDS)
        save_chart("kv-exhaustion", chart_id="timeline")

        page.click("#stop")
        page.click("#overrides summary")
        page.click("#clear")
        run_loads(1, 16, 64)
        page.select_option("select[name=weights]", "int4")
        time.sleep(STEADY_STATE_SECONDS)
        run_loads(1, 16, 64)
        save_chart("fewer-bits", chart_id="throughput")


if __name__ == "__main__":
    main()
