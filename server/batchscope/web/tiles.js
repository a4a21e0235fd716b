// The page's header, the tiles with the main metrics, and the sentence that names the bottleneck.
// Each `build...Tile` function returns the `value` and the `note` of one tile.
import { getElement, setText } from "./dom.js";
import {
  NO_VALUE,
  formatCount,
  formatDuration,
  formatNumber,
  formatPercent,
  formatUsd,
} from "./format.js";
import { setTextWithGlossary } from "./terms.js";

const MIN_LISTED_COST_FRACTION = 0.005;

function buildThroughputTile(live) {
  return {
    value: formatNumber(live.tokens_per_s),
    note: `${live.running} running, ${live.waiting} waiting`,
  };
}

function buildPerUserTile({ server, draft, tokens_per_s_per_user: tokensPerSecond }) {
  const value = tokensPerSecond ? formatNumber(tokensPerSecond) : NO_VALUE;
  if (!server.draft || !draft.user_tokens_per_step)
    return { value, note: "Once a reply has begun" };
  const notes = [
    `${draft.user_tokens_per_step.toFixed(1)} a step`,
    `${formatPercent(draft.wasted_share)} of rows wasted`,
  ];
  if (draft.time_share) notes.push(`draft\u00a0${formatPercent(draft.time_share)} of time`);
  return { value, note: notes.join(", ") };
}

function buildTtftTile(live) {
  const ttft = live.time_to_first_token;
  if (ttft?.samples) {
    const cacheHitRate = live.prefix_hit_share;
    const cacheNote = cacheHitRate ? `, prompts ${formatPercent(cacheHitRate)}\u00a0cached` : "";
    return {
      value: formatDuration(ttft.ms),
      note: `Median of ${formatCount(ttft.samples, "request")}${cacheNote}`,
    };
  }
  const longestWaitMs = 1e3 * live.longest_wait_seconds;
  if (longestWaitMs > (ttft?.ms ?? 0)) {
    return { value: `>${formatDuration(longestWaitMs)}`, note: "A request is still waiting" };
  }
  if (!ttft) return { value: NO_VALUE, note: "No request yet" };
  return {
    value: formatDuration(ttft.ms),
    note: `The latest, ${Math.round(ttft.age_seconds)} s ago`,
  };
}

function buildStepLatencyTile(live) {
  if (!live.step_ms) return { value: NO_VALUE, note: "No recent steps" };
  const notes = [
    `${formatNumber(live.tokens_per_step)} tokens a step`,
    `MBU\u00a0${formatPercent(live.mbu)}`,
    `MFU\u00a0${formatPercent(live.mfu)}`,
  ];
  return { value: formatDuration(live.step_ms), note: notes.join(", ") };
}

function buildIntensityTile(live) {
  const { flops, bandwidth } = live.server.hardware;
  return {
    value: live.step_ms ? formatNumber(live.flops_per_byte) : NO_VALUE,
    note: `The ridge is at ${formatNumber(flops / bandwidth)}`,
  };
}

function buildCostTile({ server, tokens_per_s: tokensPerSecond, usd_per_million: usdByPart }) {
  const totalUsd = usdByPart.prefill + usdByPart.decode + usdByPart.idle;
  const notes = [`$${server.usd_per_hour.toFixed(2)}/h${server.price_assumed ? " assumed" : ""}`];
  for (const part of ["prefill", "idle"]) {
    if (totalUsd && usdByPart[part] >= MIN_LISTED_COST_FRACTION * totalUsd) {
      notes.push(`${part}\u00a0${formatPercent(usdByPart[part] / totalUsd)}`);
    }
  }
  return { value: tokensPerSecond ? formatUsd(totalUsd) : NO_VALUE, note: notes.join(", ") };
}

function drawHeader(server) {
  const draftLabel = server.draft ? `draft tokens from ${server.draft}` : "";
  const labels = [server.model, server.formats, draftLabel, server.hardware.name];
  setText("server", labels.filter(Boolean).join(" · "));
  getElement("simulated").hidden = !server.simulated;
  document.title = server.simulated ? "Batchscope (simulated)" : "Batchscope";
}

export function drawTiles(live) {
  const tilesById = {
    total: buildThroughputTile(live),
    "per-user": buildPerUserTile(live),
    ttft: buildTtftTile(live),
    step: buildStepLatencyTile(live),
    intensity: buildIntensityTile(live),
    cost: buildCostTile(live),
  };
  for (const [id, { value, note }] of Object.entries(tilesById)) {
    setText(id, value);
    setTextWithGlossary(`${id}-note`, note);
  }
  drawHeader(live.server);
  setText("bottleneck", live.headline);
  setTextWithGlossary("explanation", live.explanation);
  setTextWithGlossary("kv-usage", `KV cache ${formatPercent(live.kv_usage)} full`);
}
