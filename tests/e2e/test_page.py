"""`batchscope demo` and its page, in headless Chromium.

The demo's controls are tested on a simulated GPU, and the playground on the real default model.
"""

import contextlib
import itertools
import json
import random
import re
from typing import NamedTuple

import psutil
import pytest
from playwright.sync_api import expect

from batchscope.cost_model.roofline import Bottleneck
from batchscope.telemetry.explanations import BOTTLENECK_EXPLANATIONS
from support.fast_demo import FAST_DEMO_LAUNCHER
from support.servers import ServerProcess, wait_until

XSS_PAYLOAD = '<img src=x onerror="window.hacked=1">'
# Llama 2 7B. Without grouped-query attention, its KV reads exceed its weight reads in the "Long
# context" scenario, and a step is slow enough that streaming its tokens takes little CPU time.
SIMULATED_MODEL_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
SIMULATED_GPU = "l40s"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("llama-2-7b")
    (model_directory / "config.json").write_text(json.dumps(SIMULATED_MODEL_CONFIG))
    flags = ["--simulate", SIMULATED_GPU, "--weights", "int8"]
    flags += ["--no-browser", "--allowed-origins", "*"]
    with ServerProcess(
        model_directory, *flags, command="demo", launcher=FAST_DEMO_LAUNCHER
    ) as server:
        server.wait_for_log("The live page is at")
        yield server
    assert "Traceback" not in server.log


@contextlib.contextmanager
def open_page(browser, url):
    """Afterwards, asserts that no script threw and that every request went to loopback."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page_errors = []
    request_urls = []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("request", lambda request: request_urls.append(request.url))
    with contextlib.closing(page):
        page.goto(url)
        yield page
    assert not page_errors
    assert all(request_url.startswith("http://127.0.0.1:") for request_url in request_urls)


@pytest.fixture
def demo_page(browser, demo):
    with open_page(browser, demo.url) as page:
        expect(page.locator("#controls")).to_be_visible()
        yield page
        demo.post("/demo", {"users": 0})


@pytest.fixture
def playground_page(browser, smol):
    with open_page(browser, smol.url) as page:
        expect(page.locator("#server")).not_to_be_empty()  # the first poll has been drawn
        yield page


def find_load_generator(server):
    def list_load_generators():
        children = psutil.Process(server.process.pid).children()
        return [
            child for child in children if "batchscope_loadtest.load_generator" in child.cmdline()
        ]

    return wait_until(list_load_generators)[0]


def mock_live_feed(page, live):
    """Answers every poll of /live with `live`, and waits until the page has drawn it."""
    page.unroute("**/live")
    page.route("**/live", lambda route: route.fulfill(json=live))
    expect(page.locator("#explanation")).to_have_text(live["explanation"])


def test_startup_table_compares_1_user_with_64(demo):
    row_pattern = re.compile(
        r"^ (?P<users>\d+) +(?P<total>[\d,.]+) +(?P<per_user>[\d,.]+) +[\d.,]+"
        r" +(?P<flops_per_byte>[\d.]+) ",
        re.MULTILINE,
    )
    single_user_row, batched_row = row_pattern.finditer(demo.log)
    assert single_user_row["users"] == "1"
    assert single_user_row["total"] == single_user_row["per_user"]
    assert 1.5 < float(single_user_row["flops_per_byte"]) < 3
    assert batched_row["users"] == "64"
    assert float(batched_row["flops_per_byte"]) > 20


def test_page_reports_startup_and_load_generator_failures(browser, tiny):
    with ServerProcess(tiny, "--no-browser", "--max-context", 1024, command="demo") as server:
        load_generator = find_load_generator(server)
        load_generator.suspend()
        page = browser.new_page()
        page.goto(server.url)
        description = page.locator("#scenario-description")
        slider = page.get_by_label("Users", exact=True)
        expect(description).to_contain_text("first comparing")
        expect(slider).to_be_disabled()
        assert server.post("/demo", {"users": 3}).status_code == 409
        server.wait_until_idle()  # so the server's own process generates no load

        load_generator.kill()
        expect(slider).to_be_enabled()
        expect(description).to_contain_text("process ended (status -9)")
        assert "The first comparison failed" in server.wait_for_log("(?s).*live page is at")[0]

        # The tokenizer has a token for each byte, so these prompts exceed the context.
        page.get_by_role("button", name="Long context").click()
        expect(description).to_contain_text("The users' requests fail")
        assert "512 tokens" in page.locator("#description-spacer").text_content()

        slider.fill("2")
        expect(description).to_contain_text("Move the slider")
        find_load_generator(server).kill()
        expect(description).to_contain_text("was started again")
        finished_count = server.get_metric("requests_total", outcome="length")
        wait_until(lambda: server.get_metric("requests_total", outcome="length") > finished_count)
        # Unlike the `demo` fixture, this server runs a real model.
        expect(page.locator("#breakdown")).to_contain_text(re.compile(r"Measured\d.*Predicted\d"))
        expect(page.locator("#roofline .point-label")).to_have_text(["matrices", "attention"])
        page.close()
    assert "Traceback" not in server.log


def test_slider_returns_to_0_and_follows_server_state(demo_page, demo):
    slider = demo_page.get_by_label("Users", exact=True)
    user_count_label = demo_page.locator("#users-value")
    expect(slider).to_have_value("0")
    box = slider.bounding_box()
    start_x = box["x"] + 6
    center_y = box["y"] + box["height"] / 2
    demo_page.mouse.move(start_x, center_y)
    demo_page.mouse.down()
    demo_page.mouse.move(start_x + box["width"] / 2, center_y)
    expect(user_count_label).not_to_have_text("0")
    demo_page.mouse.move(start_x, center_y)
    demo_page.mouse.up()

    demo.post("/demo", {"users": 3})
    expect(user_count_label).to_have_text("3")
    demo_page.locator("#stop").click()
    expect(user_count_label).to_have_text("0")
    slider.press("ArrowRight")
    expect(demo_page.locator("#total-note")).to_have_text("1 running, 0 waiting")


def test_slider_works_by_keyboard_and_updates_every_chart(demo_page):
    demo_page.get_by_label("Users", exact=True).focus()
    demo_page.keyboard.press("Home")
    for _ in range(4):
        demo_page.keyboard.press("ArrowRight")
    expect(demo_page.locator("#total-note")).to_have_text("4 running, 0 waiting")
    expect(demo_page.locator("#bottleneck")).to_contain_text("Limited by")
    expect(demo_page.locator("#roofline .point-label")).to_have_text(["matrices", "attention"])
    expect(demo_page.locator("#ttft")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    # The points for 1 and 64 users come from the startup comparison.
    for label in ("1 user", "4 users", "64 users"):
        tooltips = demo_page.locator("#throughput title", has_text=re.compile(f"^{label}$"))
        expect(tooltips).to_have_count(1)
    expect(demo_page.locator("#breakdown")).to_contain_text(re.compile(r"Simulated\d.*by cause\d"))
    assert demo_page.locator("#timeline").evaluate(
        """(canvas) => canvas.getContext("2d")
          .getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"""
    )


@pytest.mark.parametrize(
    ("title", "gpu", "expected_description", "expected_bottlenecks", "is_expected_state"),
    [
        pytest.param(
            "1 versus 64",
            SIMULATED_GPU,
            "One user runs alone",
            [],
            lambda live: live["running"] > 32,
            id="one-vs-64",
        ),
        pytest.param(
            "Long context",
            SIMULATED_GPU,
            "a prompt of 2,000 tokens",
            ["reading prompts", "KV reads"],
            lambda live: live["running"] == 8,
            id="long-context",
        ),
        pytest.param(
            "KV exhaustion",
            SIMULATED_GPU,
            "a KV cache of 3,000 tokens",
            ["KV capacity"],
            lambda live: "preempted" in str(live["timeline"]),
            id="kv-exhaustion",
        ),
        pytest.param(
            "Batching off",
            SIMULATED_GPU,
            "only one request",
            ["the batch cap"],
            lambda live: (
                (live["running"], live["waiting"]) == (1, 15)
                and "Longest wait" in live["explanation"]
            ),
            id="batching-off",
        ),
        pytest.param(
            "Burst of long prompts",
            "t4",  # a faster GPU finishes the burst's prefill before it becomes the bottleneck
            "four prompts of 1,000 tokens",
            ["reading prompts"],
            lambda live: live["running"] + live["waiting"] > 8 and live["tokens_per_s"],
            id="burst",
        ),
    ],
)
def test_scenario_matches_its_description(
    demo_page, demo, title, gpu, expected_description, expected_bottlenecks, is_expected_state
):
    demo.post("/demo", {"levers": {"simulate": gpu}}).raise_for_status()
    expect(demo_page.locator("#server")).to_contain_text(f"simulated {gpu}")
    expect(demo_page.locator("#bottleneck")).to_have_text("Idle.")
    button = demo_page.get_by_role("button", name=title)
    # Recorded inside the page, so that a headline is not missed if it is shown only briefly.
    demo_page.locator("#bottleneck").evaluate(
        """(headline) => {
          window.headlines = [];
          new MutationObserver(() => window.headlines.push(headline.textContent))
            .observe(headline, { subtree: true, characterData: true, childList: true });
        }"""
    )
    button.press("Enter")
    expect(button).to_have_attribute("aria-pressed", "true")
    expect(demo_page.locator("#scenario-description")).to_contain_text(expected_description)

    def has_shown_bottlenecks_in_order():
        headlines = iter(demo_page.evaluate("window.headlines"))
        return all(f"Limited by {name}." in headlines for name in expected_bottlenecks)

    wait_until(has_shown_bottlenecks_in_order, timeout_seconds=180)
    wait_until(lambda: is_expected_state(demo.get("/live").json()), timeout_seconds=180)


def test_playground_applies_sampling_params_and_escapes_markup(playground_page):
    page = playground_page
    expect(page.locator("#samples button")).to_have_count(40)
    page.get_by_label("Top-k").fill("2")
    expect(page.locator("#candidates-note")).to_contain_text("2 tokens can be drawn")
    page.get_by_label("Temperature").fill("0")
    expect(page.locator("#probabilities > span").first).to_have_text("100.0%")
    page.get_by_label("Playground").last.fill(f"{XSS_PAYLOAD}\n" * 8)
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#completion")).to_contain_text(XSS_PAYLOAD)
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_stop_button_keeps_the_text_and_aborts_the_request(playground_page):
    page = playground_page
    page.get_by_label("Temperature").fill("0")
    page.locator("#prompt").fill("1, 2, 3, 4, 5, 6,")
    # Stop is clicked inside the page at the first token, so the response cannot finish first.
    page.evaluate(
        """() => new MutationObserver((_, observer) => {
          if (!completion.textContent) return;
          observer.disconnect();
          window.clickedLabel = generate.textContent;
          generate.click();
        }).observe(completion, { childList: true })"""
    )
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/generate")):
        page.get_by_role("button", name="Generate").click()
    expect(page.locator("#generation-status")).to_have_text("Stopped")
    assert page.evaluate("window.clickedLabel") == "Stop"
    assert page.locator("#completion").text_content()
    expect(page.locator("#generate")).to_have_text("Generate")


def test_clicking_a_sample_appends_complete_characters_once(playground_page):
    page = playground_page
    prompt = page.locator("#prompt")
    samples = page.locator("#samples:not(.stale) button")
    prompt.fill("我最喜欢的动物是")
    partial_characters = samples.filter(has_text="bytes:")
    expect(partial_characters.first).to_be_disabled()
    assert partial_characters.and_(page.locator(":enabled")).count() == 0

    page.get_by_label("Temperature").fill("0")
    prompt.fill("a b c d e")
    expect(samples.first).to_have_text("·f")
    samples.first.dblclick()
    expect(samples.first).to_have_text("·g")
    # On a fast server, the new samples arrive before the second click of a double click.
    samples.first.dispatch_event("click", {"detail": 2})
    expect(prompt).to_have_value("a b c d e f")
    prompt.fill("def add(a, b):")
    expect(samples.first).to_have_text("↵···")


def test_stale_probabilities_are_dimmed_and_their_request_is_aborted(playground_page):
    page = playground_page
    prompt = page.locator("#prompt")
    probabilities = page.locator("#probabilities")
    expect(page.locator("#samples:not(.stale) button")).to_have_count(40)
    with page.expect_request("**/odds"):
        prompt.fill("A long story. " * 1900)
    expect(probabilities).to_have_css("opacity", "0.45")
    with page.expect_event("requestfailed"):
        prompt.fill("The capital of France is")
    expect(probabilities.locator("code").first).to_have_text("·Paris")
    expect(probabilities).to_have_css("opacity", "1")


def test_theme_follows_the_system_until_toggled_and_then_persists(demo_page):
    def get_background_color():
        return demo_page.evaluate("getComputedStyle(document.body).backgroundColor")

    light_background = get_background_color()
    demo_page.emulate_media(color_scheme="dark")
    assert get_background_color() != light_background
    demo_page.get_by_role("button", name="Light / dark").click()
    demo_page.reload()
    assert get_background_color() == light_background


def get_relative_luminance(page, color_variable):
    """WCAG's relative luminance of the CSS custom property `color_variable`."""
    css_color = page.locator("h1").evaluate(
        """(element, name) => {
          if (!getComputedStyle(element).getPropertyValue(`--${name}`)) throw new Error(name);
          element.style.color = `var(--${name})`;
          return getComputedStyle(element).color;
        }""",
        color_variable,
    )
    red, green, blue = (
        ((int(channel) / 255 + 0.055) / 1.055) ** 2.4 for channel in re.findall(r"\d+", css_color)
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_text_and_graphics_meet_wcag_contrast_ratios(demo_page):
    text_colors = ("text", "muted", "blue", "orange-text", "red")
    graphics_colors = ("orange", "green", "grey")
    backgrounds = ("card", "page")
    for color_scheme in ("light", "dark"):
        demo_page.emulate_media(color_scheme=color_scheme)
        luminances = {
            color: get_relative_luminance(demo_page, color)
            for color in (*text_colors, *graphics_colors, *backgrounds)
        }
        for color, background in itertools.product(text_colors + graphics_colors, backgrounds):
            darker, lighter = sorted([luminances[color], luminances[background]])
            contrast_ratio = (lighter + 0.05) / (darker + 0.05)
            min_ratio = 4.5 if color in text_colors else 3
            assert contrast_ratio >= min_ratio, (color_scheme, color, background)


class BoundingBox(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    def compute_gap(self, other):
        """The distance between the boxes along one axis, which is negative if they overlap."""
        return max(
            self.x - other.x - other.width,
            other.x - self.x - self.width,
            self.y - other.y - other.height,
            other.y - self.y - self.height,
        )


def get_svg_boxes(page, selector):
    boxes = page.locator(selector).evaluate_all(
        """(elements) => elements.map((element) => element.getBBox())
          .map(({ x, y, width, height }) => ({ x, y, width, height }))"""
    )
    return [BoundingBox(**box) for box in boxes]


def make_crowded_curve_points(seed):
    """As many throughput points as a curve can have, some of them nearly coincident."""
    rng = random.Random(seed)
    per_user_speeds = {1: 150, 2: 145, 4: 130, 8: 107, 16: 89, 32: 56, 64: 32, 128: 17}
    # Each is (scenario, user count, tokens/s per user, total tokens/s).
    loads = [("", count, speed, count * speed) for count, speed in per_user_speeds.items()]
    loads += [
        ("Batching off", 16, 149, 148),
        ("Long context", 8, 23, 179),
        ("Burst of long prompts", 12, 44, 344),
        ("KV exhaustion", 32, 37, 1039),
    ]
    return [
        {
            "scenario": scenario,
            "users": user_count,
            "tokens_per_s_per_user": per_user_speed * rng.uniform(0.9, 1.1),
            "tokens_per_s": total_speed,
        }
        for scenario, user_count, per_user_speed, total_speed in loads
    ]


@pytest.mark.parametrize("width", [340, 600, 1020, 1300, 1600])
def test_layout_does_not_shift_and_point_labels_do_not_overlap(playground_page, smol, demo, width):
    page = playground_page
    page.set_viewport_size({"width": width, "height": 700})
    # The feed of a real model with the demo's state, so the page has both playground and controls.
    idle_feed = smol.get("/live").json()
    idle_feed |= {"demo": demo.get("/live").json()["demo"], "explanation": "", "step_ms": 0}
    points = make_crowded_curve_points(seed=width)
    busy_feed = idle_feed | {
        "headline": "Limited by reading prompts.",
        "explanation": BOTTLENECK_EXPLANATIONS[Bottleneck.PREFILL]
        + " Longest wait for a first token: 100.0 s.",
        "tokens_per_s": 1234,
        "step_ms": 123,
        "tokens_per_step": 512,
        "running": 256,
        "waiting": 3840,
        "usd_per_million": {"prefill": 0.3, "decode": 0.4, "idle": 0.3},
        "demo": idle_feed["demo"] | {"experiment": "burst", "users": 256},
        "curves": [idle_feed["curves"][0] | {"points": points}],
    }

    def get_control_offsets():
        return page.evaluate(
            """() => ["#users", "#stop", "#generate"].map((selector) =>
              Math.round(document.querySelector(selector).getBoundingClientRect().top + scrollY))"""
        )

    mock_live_feed(page, idle_feed)
    expect(page.locator("#controls")).to_be_visible()
    expect(page.locator("#generate")).to_be_visible()
    idle_offsets = get_control_offsets()
    mock_live_feed(page, busy_feed)
    assert get_control_offsets() == idle_offsets
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    labels = get_svg_boxes(page, "#throughput .point-label")
    leaders = get_svg_boxes(page, "#throughput .leader")
    markers = get_svg_boxes(page, "#throughput circle:not(.current-load)")
    assert len(labels) == len(points)
    for label, other_label in itertools.combinations(labels, 2):
        assert label.compute_gap(other_label) > -2
    for label, marker in itertools.product(labels, markers):
        assert label.compute_gap(marker) > -2
    for label, leader, marker in zip(labels, leaders, markers, strict=True):
        assert label.x > 0
        assert leader.compute_gap(marker) <= 0
        assert leader.compute_gap(label) < 14


def test_controls_reject_an_origin_that_the_api_allows_and_too_many_users(demo):
    cross_origin_headers = {"Origin": "http://other.example"}
    assert demo.post("/tokenize", {"prompt": "a"}, headers=cross_origin_headers).ok
    assert demo.post("/demo", {"users": 5}, headers=cross_origin_headers).status_code == 403
    assert demo.post("/demo", {"users": 257}).status_code == 400


def test_page_shows_why_a_control_request_was_rejected(demo_page, demo):
    def forward_with_mismatched_origin(route):
        """Acts as a proxy that rewrites the Host header."""
        headers = {"Origin": "https://proxy.example"}
        response = demo.post("/demo", route.request.post_data, headers=headers)
        route.fulfill(status=response.status_code, json=response.json())

    demo_page.route("**/demo", forward_with_mismatched_origin, times=1)
    slider = demo_page.get_by_label("Users", exact=True)
    description = demo_page.locator("#scenario-description")
    slider.fill("2")
    expect(description).to_contain_text("refused that. Origin")
    expect(slider).to_have_value("0")
    slider.fill("1")
    expect(description).to_contain_text("Move the slider")


def test_page_and_scripts_are_served_with_no_cache(demo):
    for path in ("/", "/static/main.js"):
        assert demo.get(path).headers["Cache-Control"] == "no-cache"


def test_serve_page_asks_for_the_api_key_and_has_no_controls(browser, tiny):
    with ServerProcess(tiny, api_key="s3cret") as server:
        page = browser.new_page()
        page.goto(server.url)
        error_banner = page.locator("#error-banner")
        page.get_by_label("API key").fill("“s3cret”")
        page.keyboard.press("Enter")
        expect(error_banner).to_contain_text("not this server's key")

        page.reload()
        page.get_by_label("API key").fill("s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("#samples button")).to_have_count(40)
        expect(page.locator("#controls")).to_be_hidden()
        # Without users, the speed per user is undefined rather than 0.
        expect(page.locator("#per-user")).to_have_text("\N{EN DASH}")

        page.route("**/live", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"))
        expect(error_banner).to_contain_text("status 502")
        page.unroute("**/live")
    expect(error_banner).to_contain_text("does not answer")
    page.close()
