// Draws the roofline, the step time breakdown and the request timeline from a /live snapshot.
import { createBar, getElement, getElementSize, render, setText } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";
import { ScatterPlot, createLogAxis } from "./plot.js";
import { linkGlossaryTerms, setTextWithGlossary } from "./terms.js";

const formatTeraflops = (flops) => (flops / 1e12).toPrecision(3);

function formatCeilings({ bandwidth, flops, attention_flops: attentionFlops }) {
  const attentionNote = attentionFlops ? ` (${formatTeraflops(attentionFlops)} in attention)` : "";
  return `${formatNumber(bandwidth / 1e9)} GB/s, ${formatTeraflops(flops)} TFLOP/s${attentionNote}`;
}

// The x axis is arithmetic intensity in FLOPs per byte, and the y axis is GFLOP/s.
export function drawRoofline({ server, roofline }) {
  const peakGflops = server.hardware.flops / 1e9;
  const bandwidthGbps = server.hardware.bandwidth / 1e9;
  const ridge = peakGflops / bandwidthGbps;
  const points = Object.entries(roofline)
    .map(([name, [intensity, flops]]) => ({
      colorClass: name,
      label: name,
      x: intensity,
      y: flops / 1e9,
    }))
    .filter((point) => point.y > 0);

  // The axis ranges depend only on the hardware, unless a point would fall outside them.
  const xValues = points.map((point) => point.x);
  const yValues = points.map((point) => point.y);
  const minX = Math.min(0.5, ...xValues);
  const maxX = Math.max(16 * ridge, ridge ** 2 / 3, ...xValues);
  const minY = Math.min(bandwidthGbps / 5, ...yValues);
  const maxY = Math.max(2.5 * peakGflops, ...yValues);
  const plot = new ScatterPlot(
    getElement("roofline"),
    createLogAxis("FLOPs per byte", minX, maxX),
    createLogAxis("GFLOP/s", minY, maxY),
  );

  const ridgePoint = { x: ridge, y: peakGflops };
  const roof = [{ x: minX, y: minX * bandwidthGbps }, ridgePoint, { x: maxX, y: peakGflops }];
  plot.addPolyline("roof-area", [{ x: minX, y: minY }, ...roof, { x: maxX, y: minY }]);
  plot.addPolyline("ridge-line", [{ x: ridge, y: minY }, ridgePoint]);
  plot.addPolyline("roof", roof);

  const leftOfRidge = plot.toPixelX(ridge) - 0.5 * plot.em;
  const rightOfRidge = plot.toPixelX(ridge) + 0.5 * plot.em;
  const aboveRoof = plot.toPixelY(peakGflops) - 0.7 * plot.em;
  const aboveAxis = plot.toPixelY(minY) - 0.5 * plot.em;
  plot.addText("memory-bound", { x: leftOfRidge, y: aboveRoof, anchor: "end" });
  plot.addText("compute-bound", { x: rightOfRidge, y: aboveRoof, anchor: "start" });
  plot.addText(`ridge ${formatNumber(ridge)}`, { x: rightOfRidge, y: aboveAxis, anchor: "start" });
  plot.addPoints(points);
  plot.render();

  const source = server.simulated ? "Simulated ceilings, from the datasheet" : "Measured ceilings";
  const datasheetNote = server.datasheet ? ` Datasheet: ${formatCeilings(server.datasheet)}.` : "";
  const ridgeNote = "Left of the ridge, reading takes longer than arithmetic.";
  setTextWithGlossary(
    "roofline-note",
    `${source}: ${formatCeilings(server.hardware)}.${datasheetNote} ${ridgeNote}`,
  );
}

// The keys are those of `predicted_ms` and `measured_ms`, and are also CSS color classes.
const STEP_PART_LABELS = {
  fixed: "Fixed",
  rows: "Rows",
  kv: "KV reads",
  prompt: "Prompts",
  matrix: "Matrices, sampling",
  attention: "Attention",
};

const sumValues = (object) => Object.values(object).reduce((sum, value) => sum + value);

function createStackedBar(title, msByPart, fullWidthMs) {
  const parts = Object.entries(msByPart);
  const segments = parts.map(([part, ms]) => createBar(part, ms / fullWidthMs));
  const legendItems = parts
    .filter(([part]) => STEP_PART_LABELS[part])
    .map(([part, ms]) => ["li", { class: part }, `${STEP_PART_LABELS[part]} ${formatNumber(ms)}`]);
  const total = `${formatNumber(sumValues(msByPart))} ms`;
  return [
    "div",
    {},
    ["p", {}, ["span", {}, ...linkGlossaryTerms(title)], ["b", {}, total]],
    ["div", { class: "stack" }, ...segments],
    ["ul", { class: "legend" }, ...legendItems],
  ];
}

function describeBreakdown(live) {
  if (!live.step_ms) return "No recent steps.";
  const attentionNote = live.server.attention_timed
    ? ""
    : " Attention's share is estimated from its floor.";
  if (live.server.simulated) {
    return `No model runs: each step waits as long as a good engine is expected to take.${attentionNote}`;
  }
  const hostNote = `Between steps, Python adds ${live.measured_ms.host.toFixed(2)} ms.`;
  const errorNote = `Median error of predictions: ${formatPercent(live.prediction_error)}.`;
  return `${hostNote} ${errorNote}${attentionNote}`;
}

export function drawBreakdown(live) {
  // Host time falls between steps, so it is not part of the bar.
  const { host, ...measuredMs } = live.measured_ms;
  const { simulated } = live.server;
  const bars = [
    { title: simulated ? "Simulated" : "Measured", msByPart: measuredMs },
    { title: simulated ? "The same, by cause" : "Predicted", msByPart: live.predicted_ms },
    { title: "Floor at the ceilings", msByPart: { floor: live.floor_ms } },
  ];
  const maxTotalMs = Math.max(1e-9, ...bars.map(({ msByPart }) => sumValues(msByPart)));
  render(
    getElement("breakdown"),
    bars.map(({ title, msByPart }) => createStackedBar(title, msByPart, maxTotalMs)),
  );
  setText("breakdown-note", describeBreakdown(live));
}

const MIN_TIMELINE_ROWS = 14;
const MIN_ROW_PITCH_FOR_GAP_PIXELS = 3;
const MIN_PREFILL_WIDTH_PIXELS = 4;

// `timeline` has a row of [sequenceId, phases] for each request. Each phase is [name, startSeconds],
// where the time is relative to now, and so negative.
export function drawTimeline({ timeline, timeline_seconds: timelineSeconds }) {
  const canvas = getElement("timeline");
  const cssSize = getElementSize(canvas);
  const width = Math.round(cssSize.width * devicePixelRatio);
  const height = Math.round(cssSize.height * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, width, height);

  const colorsByPhase = {};
  for (const legendItem of canvas.parentNode.querySelectorAll(".legend li")) {
    colorsByPhase[legendItem.className] = getComputedStyle(legendItem, "::before").backgroundColor;
  }
  // Rounded, because the canvas fills whole pixels faster.
  const toPixelX = (seconds) => Math.round(width * (1 + seconds / timelineSeconds));
  const rowPitch = height / Math.max(timeline.length, MIN_TIMELINE_ROWS);
  const rowGap = rowPitch >= MIN_ROW_PITCH_FOR_GAP_PIXELS ? 1 : 0;

  for (const [rowIndex, [sequenceId, phases]] of timeline.entries()) {
    const top = Math.round(rowIndex * rowPitch);
    const bottom = Math.round((rowIndex + 1) * rowPitch) - rowGap;
    const rowHeight = Math.max(1, bottom - top);
    // Rows without a gap between them alternate in opacity.
    context.globalAlpha = !rowGap && sequenceId % 2 ? 0.55 : 1;
    // In reverse order, so that a widened prefill is painted over the phase that follows.
    for (let phaseIndex = phases.length - 1; phaseIndex >= 0; phaseIndex--) {
      const [phase, startSeconds] = phases[phaseIndex];
      const endSeconds = phases[phaseIndex + 1]?.[1] ?? 0;
      let phaseWidth = toPixelX(endSeconds) - toPixelX(startSeconds);
      if (phase === "prefill") phaseWidth = Math.max(MIN_PREFILL_WIDTH_PIXELS, phaseWidth);
      context.fillStyle = colorsByPhase[phase] ?? "transparent";
      context.fillRect(toPixelX(startSeconds), top, phaseWidth, rowHeight);
    }
  }
  setText("timeline-start", `${timelineSeconds} s ago`);
}
