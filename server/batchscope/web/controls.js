// The demo's controls. Under `batchscope serve`, `demo` is null in /live and the controls stay hidden.
// In the server's JSON, a scenario is an `experiment` and the setting overrides are `levers`.
import { sendRequest } from "./api.js";
import { getElement, render, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { drawComparison, drawOverrides } from "./overrides.js";
import { setTextWithGlossary } from "./terms.js";

// Indexed by the slider's value.
const SLIDER_USER_COUNTS = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256];
const DEFAULT_DESCRIPTION =
  "Move the slider, or choose an experiment. Each user is a real HTTP client.";
const REQUEST_TIMEOUT_MS = 5000;

const slider = getElement("users");
slider.max = SLIDER_USER_COUNTS.length - 1;
const overridesPanel = getElement("overrides");

// The slider shows the server's state, except while it is dragged or a control request is pending.
let isDraggingSlider = false;
let requestQueue = Promise.resolve(); // control requests are sent one at a time, in order
let pendingRequestCount = 0;
let lastResponseTime = 0;
let rejectionMessage = ""; // shown until the next request

function showUserCount(userCount) {
  setText("users-value", String(userCount));
  slider.setAttribute("aria-valuetext", formatCount(userCount, "user"));
}

// Returns the result of `parseResponse`, or undefined on failure. An error response sets
// `rejectionMessage`. A network error is ignored here, because the next poll of /live reports it.
async function trySendRequest(path, { body, parseResponse }) {
  rejectionMessage = "";
  try {
    const response = await sendRequest(path, {
      body,
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    return await parseResponse(response);
  } catch (error) {
    if (error.status) rejectionMessage = `The server refused that. ${error.message}`;
  }
}

function queueControlRequest(body, path = "demo") {
  pendingRequestCount++;
  requestQueue = requestQueue.then(async () => {
    const demoState = await trySendRequest(path, {
      body,
      parseResponse: (response) => response.json(),
    });
    pendingRequestCount--;
    lastResponseTime = performance.now();
    if (demoState) drawControls(demoState, lastResponseTime);
  });
}

function drawScenarioButtons(demoState) {
  const scenarioButtons = [];
  const comparisonButtons = [];
  for (const [name, { title, compares: isComparison }] of Object.entries(demoState.experiments)) {
    const attributes = {
      type: "button",
      value: name,
      "aria-pressed": name === demoState.experiment,
    };
    const buttons = isComparison ? comparisonButtons : scenarioButtons;
    buttons.push(["button", attributes, title]);
  }
  render(getElement("scenarios"), scenarioButtons);
  render(getElement("comparisons"), comparisonButtons);
}

function drawDescription(demoState) {
  const notice = rejectionMessage || demoState.notice;
  const description = demoState.experiments[demoState.experiment]?.watch ?? DEFAULT_DESCRIPTION;
  setTextWithGlossary("scenario-description", notice || description);
  getElement("scenario-description").classList.toggle("notice", Boolean(notice));
  // Invisible copies of all descriptions reserve the height of the longest one.
  const paragraphs = Object.values(demoState.experiments).map(({ watch }) => ["p", {}, watch]);
  render(getElement("description-spacer"), paragraphs);
}

// `requestTime` is when `demoState` was requested. A state that may predate the latest control
// request is stale, and is not drawn.
export function drawControls(demoState, requestTime) {
  getElement("controls").hidden = !demoState;
  getElement("chart-tools").hidden = !demoState;
  if (!demoState || pendingRequestCount || requestTime < lastResponseTime) return;

  getElement("controls").disabled = !demoState.steerable;
  drawScenarioButtons(demoState);
  drawOverrides(demoState.levers);
  drawComparison(demoState.comparison, { isSimulated: Boolean(demoState.levers.simulate.value) });
  drawDescription(demoState);
  if (!isDraggingSlider) {
    slider.value = SLIDER_USER_COUNTS.findIndex((userCount) => userCount >= demoState.users);
    showUserCount(demoState.users);
  }
}

function handleScenarioClick({ target }) {
  if (target.value) queueControlRequest({ experiment: target.value });
}

// A plain link could not send the API key.
async function downloadCurvesCsv() {
  const blob = await trySendRequest("demo/curves.csv", {
    parseResponse: (response) => response.blob(),
  });
  if (!blob) return;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = "batchscope-curves.csv";
  link.click();
}

slider.onpointerdown = () => {
  isDraggingSlider = true;
};
for (const eventType of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(eventType, () => {
    isDraggingSlider = false;
  });
}
slider.oninput = () => showUserCount(SLIDER_USER_COUNTS[slider.value]);
slider.onchange = () => queueControlRequest({ users: SLIDER_USER_COUNTS[slider.value] });

overridesPanel.open = sessionStorage.getItem("overrides-open") === "true";
overridesPanel.ontoggle = () => sessionStorage.setItem("overrides-open", overridesPanel.open);
overridesPanel.onchange = ({ target }) =>
  queueControlRequest({ levers: { [target.name]: target.value } });

getElement("scenarios").onclick = handleScenarioClick;
getElement("comparisons").onclick = handleScenarioClick;
getElement("stop").onclick = () => queueControlRequest({ users: 0 });
getElement("clear").onclick = () => queueControlRequest({}, "demo/clear");
getElement("save").onclick = downloadCurvesCsv;
