// Polls /live, and redraws the page from each snapshot.
import { describeError, getApiKey, sendRequest, storeApiKey } from "./api.js";
import { drawBreakdown, drawRoofline, drawTimeline } from "./charts.js";
import { drawControls } from "./controls.js";
import { drawCurves } from "./curves.js";
import { getElement, setText } from "./dom.js";
import { refreshProbabilities } from "./playground.js";
import { drawTiles } from "./tiles.js";

// Nothing is animated between polls, because on a laptop the browser shares its cores with the model.
const POLL_INTERVAL_MS = 400;
const POLL_TIMEOUT_MS = 5000;

// An empty `message` hides the banner.
function showError(message) {
  getElement("error-banner").hidden = !message;
  setText("error-banner", message);
}

// The playground's probabilities depend on the number formats, so they are requested again when the
// formats change or the engine comes back. This is "" while no real engine is available.
let playgroundFormats = "";

// `server` is that key of /live, or null if the poll failed.
function updateConnectionState(server) {
  const hasRealEngine = server && server.engine_up && !server.switching && !server.simulated;
  const formats = hasRealEngine ? server.formats : "";
  if (formats && formats !== playgroundFormats) refreshProbabilities();
  playgroundFormats = formats;
  if (server) getElement("playground").hidden = server.simulated;
  document.querySelector("main").classList.toggle("stale", !server);
}

function getServerError(server) {
  if (server.switching) return "";
  if (server.engine_up) return server.late; // the warning that a simulation lags, if any
  return server.refusal ?? "The engine is restarting.";
}

function handlePollError(error, sentApiKey) {
  updateConnectionState(null);
  const isUnauthorized = error.status === 401;
  getElement("key-form").hidden = !isUnauthorized;
  if (!isUnauthorized) {
    showError(`${describeError(error)} Trying again.`);
    return;
  }
  // The visitor may have entered another key while the request was in flight.
  const isCurrentKeyRejected = sentApiKey && sentApiKey === getApiKey();
  showError(isCurrentKeyRejected ? "That is not this server's key. Try again." : "");
}

async function refreshPage() {
  const requestTime = performance.now();
  const sentApiKey = getApiKey();
  let live;
  try {
    const response = await sendRequest("live", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    live = await response.json();
  } catch (error) {
    handlePollError(error, sentApiKey);
    return;
  }
  getElement("key-form").hidden = true;
  showError(getServerError(live.server));
  drawControls(live.demo, requestTime);
  drawTiles(live);
  drawTimeline(live);
  drawRoofline(live);
  drawCurves(live);
  drawBreakdown(live);
  updateConnectionState(live.server);
}

getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  storeApiKey(getElement("key").value.trim());
  showError("");
};

async function pollServer() {
  try {
    if (!document.hidden) await refreshPage();
  } finally {
    setTimeout(pollServer, POLL_INTERVAL_MS);
  }
}
pollServer();
