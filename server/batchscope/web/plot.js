// An SVG scatter plot, drawn at the element's size in pixels so that its text is not scaled.
//
// An axis is { title, ticks, normalize }, where `normalize` maps the axis's range to [0, 1].
import { getElementSize, render } from "./dom.js";
import { placeLabels } from "./labels.js";

const TICK_FORMAT = new Intl.NumberFormat("en", { notation: "compact" });
const MAX_TICK_INTERVALS = 5;

export function createLogAxis(title, min, max) {
  const ticks = [];
  for (let exponent = Math.ceil(Math.log10(min)); 10 ** exponent <= max; exponent++) {
    ticks.push(10 ** exponent);
  }
  return { title, ticks, normalize: (value) => Math.log(value / min) / Math.log(max / min) };
}

// The axis runs from 0 to the first tick that is at least `max`.
export function createLinearAxis(title, max) {
  const magnitude = 10 ** Math.floor(Math.log10(max / MAX_TICK_INTERVALS));
  const multiplier = [1, 2, 5, 10].find((factor) => MAX_TICK_INTERVALS * factor * magnitude >= max);
  const tickInterval = magnitude * multiplier;
  const tickCount = Math.ceil(max / tickInterval) + 1;
  const ticks = Array.from({ length: tickCount }, (_, index) => index * tickInterval);
  return { title, ticks, normalize: (value) => value / ticks.at(-1) };
}

// `fraction` is clamped to [0, 1].
function interpolate(start, end, fraction) {
  return start + (end - start) * Math.min(1, Math.max(0, fraction));
}

function getMarkerRadiusEm({ label, isSmall }) {
  if (isSmall) return 0.3;
  return label ? 0.5 : 0.4;
}

// The `add` methods collect virtual nodes, and `render` puts them in the SVG element.
export class ScatterPlot {
  constructor(svgElement, xAxis, yAxis) {
    const { width, height, em } = getElementSize(svgElement);
    const leftMarginEm = yAxis.ticks.includes(1e5) ? 4 : 3.6; // "100K" is the widest tick label
    this.svgElement = svgElement;
    this.xAxis = xAxis;
    this.yAxis = yAxis;
    this.em = em;
    this.dataArea = {
      left: leftMarginEm * em,
      right: width - em,
      top: 0.6 * em,
      bottom: height - 2.6 * em,
    };
    // A point's label may extend into the top and right margins.
    this.labelBounds = { ...this.dataArea, right: width, top: 0 };
    this.virtualNodes = [];
    this.#addAxes(height);
  }

  toPixelX(value) {
    return interpolate(this.dataArea.left, this.dataArea.right, this.xAxis.normalize(value));
  }

  toPixelY(value) {
    return interpolate(this.dataArea.bottom, this.dataArea.top, this.yAxis.normalize(value));
  }

  addElement(tag, attributes, ...children) {
    this.virtualNodes.push([tag, attributes, ...children]);
  }

  // `x` and `y` are in pixels.
  addText(text, { x, y, anchor = "middle", ...attributes }) {
    this.addElement("text", { x, y, "text-anchor": anchor, ...attributes }, text);
  }

  // Each of `vertices` is `{ x, y }` in data coordinates.
  addPolyline(className, vertices) {
    const points = vertices.map(({ x, y }) => `${this.toPixelX(x)},${this.toPixelY(y)}`).join(" ");
    this.addElement("polyline", { class: className, points });
  }

  // Each of `points` is `{ x, y, colorClass, label, tooltip, isSmall }` in data coordinates.
  // A leader line joins each label to its marker, so that labels are unambiguous in a dense plot.
  addPoints(points) {
    const { em } = this;
    const pixelPoints = points.map((point) => ({
      ...point,
      x: this.toPixelX(point.x),
      y: this.toPixelY(point.y),
    }));
    const placedPoints = placeLabels(pixelPoints, this.labelBounds, em);
    for (const { colorClass, x, y, leader } of placedPoints.filter(({ label }) => label)) {
      const [, end] = leader;
      this.addElement("line", {
        class: `leader ${colorClass}`,
        x1: x,
        y1: y,
        x2: end.x,
        y2: end.y,
      });
    }
    for (const point of placedPoints) {
      const { colorClass, label, tooltip = label, x, y, labelBox } = point;
      const radius = getMarkerRadiusEm(point) * em;
      this.addElement("circle", { class: colorClass, cx: x, cy: y, r: radius }, [
        "title",
        {},
        tooltip,
      ]);
      if (label) {
        this.addText(label, {
          x: (labelBox.left + labelBox.right) / 2,
          y: labelBox.bottom - 0.25 * em,
          class: `point-label ${colorClass}`,
        });
      }
    }
  }

  render() {
    render(this.svgElement, this.virtualNodes);
  }

  #addAxes(svgHeight) {
    const { em, xAxis, yAxis } = this;
    const { left, right, top, bottom } = this.dataArea;
    for (const tick of xAxis.ticks) {
      const x = this.toPixelX(tick);
      this.addElement("line", { class: "grid", x1: x, x2: x, y1: top, y2: bottom });
      this.addText(TICK_FORMAT.format(tick), { x, y: bottom + 1.1 * em });
    }
    for (const tick of yAxis.ticks) {
      const y = this.toPixelY(tick);
      this.addElement("line", { class: "grid", x1: left, x2: right, y1: y, y2: y });
      this.addText(TICK_FORMAT.format(tick), {
        x: left - 0.4 * em,
        y: y + 0.3 * em,
        anchor: "end",
      });
    }
    this.addText(xAxis.title, { x: (left + right) / 2, y: svgHeight - 0.3 * em });
    this.addText(yAxis.title, { x: -(top + bottom) / 2, y: 0.85 * em, transform: "rotate(-90)" });
  }
}
