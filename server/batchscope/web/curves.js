// Plots total tokens/s against tokens/s per user, with one curve for each set of server settings.
// Only the points of the current curve are labeled.
import { getElement, render, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { ScatterPlot, createLinearAxis } from "./plot.js";

const COLOR_COUNT = 6; // style.css defines .curve-0 to .curve-5
const AXIS_HEADROOM = 1.08;
const MIN_AXIS_TOKENS_PER_S = 10;

// Once every color has been used, the colors repeat with hollow markers.
function getColorClass(curveIndex) {
  const colorClass = `curve-${curveIndex % COLOR_COUNT}`;
  const isHollow = Math.floor(curveIndex / COLOR_COUNT) % 2 === 1;
  return isHollow ? `${colorClass} hollow` : colorClass;
}

const toCoordinates = (metrics) => ({ x: metrics.tokens_per_s_per_user, y: metrics.tokens_per_s });
const getBaseName = (path) => path.split("/").findLast(Boolean);

// Returns one label for each of the curve's settings, always in the same order.
function getSettingLabels({ model, device, weights, kv_format: kvFormat, draft }) {
  const draftLabel = draft ? `draft tokens from ${getBaseName(draft)}` : "no draft";
  return [getBaseName(model), device, `${weights} weights`, `${kvFormat} KV`, draftLabel];
}

// With several curves, the legend names the settings that differ, and the caption names the rest.
function drawLegend(curves) {
  const labelsByCurve = curves.map(getSettingLabels);
  const hasSeveralCurves = curves.length > 1;
  const isCommon = (label, settingIndex) =>
    hasSeveralCurves && labelsByCurve.every((labels) => labels[settingIndex] === label);

  const legendItems = curves.map((curve, curveIndex) => {
    const labels = labelsByCurve[curveIndex].filter((label, index) => !isCommon(label, index));
    const attributes = { class: getColorClass(curveIndex), "aria-current": curve.current };
    return ["li", attributes, labels.join(" · ")];
  });
  render(getElement("curves"), legendItems);

  const commonLabels = labelsByCurve[0].filter(isCommon).join(" · ");
  const commonNote = commonLabels ? ` All have in common: ${commonLabels}.` : "";
  setText("curves-note", `A point for each load that held steady; the ring is now.${commonNote}`);
}

function formatPointLabel(point, scenarioPointCount) {
  if (!point.scenario) return formatCount(point.users, "user");
  return scenarioPointCount > 1 ? `${point.scenario}, ${point.users}` : point.scenario;
}

// Adds a line through the points of each scenario of `curve`, and returns the points' markers.
function addCurve(plot, curve, colorClass) {
  const markers = [];
  const settingsLabel = getSettingLabels(curve).join(" · ");
  const sortedPoints = curve.points.toSorted((a, b) => a.users - b.users);
  for (const [scenario, points] of Map.groupBy(sortedPoints, (point) => point.scenario)) {
    plot.addPolyline(
      `curve ${colorClass}${scenario ? " scenario" : ""}`,
      points.map(toCoordinates),
    );
    for (const point of points) {
      const label = formatPointLabel(point, points.length);
      markers.push({
        ...toCoordinates(point),
        colorClass,
        label: curve.current ? label : "",
        tooltip: curve.current ? label : `${label}: ${settingsLabel}`,
        // A scenario's point can coincide with that of a plain user count, and must not hide it.
        isSmall: Boolean(scenario),
      });
    }
  }
  return markers;
}

export function drawCurves(live) {
  const { curves } = live;
  const allMetrics = [live, ...curves.flatMap((curve) => curve.points)];
  const getAxisMax = (key) =>
    AXIS_HEADROOM * Math.max(MIN_AXIS_TOKENS_PER_S, ...allMetrics.map((metrics) => metrics[key]));
  const plot = new ScatterPlot(
    getElement("throughput"),
    createLinearAxis("tokens/s per streaming user", getAxisMax("tokens_per_s_per_user")),
    createLinearAxis("total tokens/s", getAxisMax("tokens_per_s")),
  );
  const markers = curves.flatMap((curve, index) => addCurve(plot, curve, getColorClass(index)));
  plot.addPoints(markers);
  if (live.tokens_per_s_per_user) {
    const { x, y } = toCoordinates(live);
    plot.addElement("circle", {
      class: "current-load",
      cx: plot.toPixelX(x),
      cy: plot.toPixelY(y),
      r: 0.7 * plot.em,
    });
  }
  plot.render();
  drawLegend(curves);
  getElement("save").disabled = markers.length === 0;
}
