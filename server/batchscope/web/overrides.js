// The demo's setting overrides, and the table in which a scenario compares two sets of overrides.
import { getElement, render } from "./dom.js";
import { NO_VALUE, formatCount, formatNumber } from "./format.js";

export function drawOverrides(overrides) {
  for (const select of getElement("overrides").querySelectorAll("select")) {
    const { value: currentValue, choices } = overrides[select.name];
    select.parentNode.hidden = choices.length < 2;
    render(
      select,
      choices.map(([value, label]) => ["option", { value }, label]),
    );
    // Assigning an unchanged value would reset the highlighted option of an open dropdown.
    if (select.value !== currentValue) select.value = currentValue;
  }
}

// Each of `stages` is `{ side, users, tokens_per_s }`, where `side` is the label of its column and
// `tokens_per_s` is null until the stage has been measured.
export function drawComparison(stages, { isSimulated }) {
  const runningStage = stages.find((stage) => stage.tokens_per_s === null);

  function formatThroughput(stage) {
    if (stage === runningStage) return "running…";
    return stage.tokens_per_s ? formatNumber(stage.tokens_per_s) : NO_VALUE;
  }

  function createRow([userCount, [baseline, variant]]) {
    const speedup = variant.tokens_per_s
      ? `× ${(variant.tokens_per_s / baseline.tokens_per_s).toFixed(2)}`
      : NO_VALUE;
    return [
      "tr",
      {},
      ["th", { scope: "row" }, formatCount(userCount, "user")],
      ["td", {}, formatThroughput(baseline)],
      ["td", {}, formatThroughput(variant)],
      ["td", {}, speedup],
    ];
  }

  const columnLabels = new Set(stages.map((stage) => stage.side));
  const headers = [`${isSimulated ? "Simulated" : "Total"} tokens/s`, ...columnLabels, "Gain"];
  const headerRow = ["tr", {}, ...headers.map((header) => ["th", { scope: "col" }, header])];
  const stagesByUserCount = Map.groupBy(stages, (stage) => stage.users);
  getElement("comparison").hidden = stages.length === 0;
  render(getElement("comparison"), [headerRow, ...Array.from(stagesByUserCount, createRow)]);
}
