// Positions a label near each point of a plot, with a leader line from the point to the label.
// It is a greedy search for the placement of lowest cost. All coordinates are in pixels.
//
// A box is { left, right, top, bottom }, a position is { x, y }, and a segment is two positions.

const LEADER_LENGTHS_EM = [1.1, 1.8, 2.6, 3.5, 4.6, 6, 7.5, 9.5, 12];
const LEADER_ANGLES = Array.from({ length: 24 }, (_, index) => (index * Math.PI) / 12);
const PASS_COUNT = 3;
// The unit of cost is one em of leader length.
const OUT_OF_BOUNDS_COST = 2000;
const OVERLAP_COST = 200; // a label covers a marker or another label
const LEADER_THROUGH_BOX_COST = 20; // a leader passes through a marker or a label
const LEADER_CROSSING_COST = 4;

function createSquareBox({ x, y }, halfSize) {
  return { left: x - halfSize, right: x + halfSize, top: y - halfSize, bottom: y + halfSize };
}

function boxesOverlap(a, b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

function isInside(box, bounds) {
  return (
    box.left >= bounds.left &&
    box.right <= bounds.right &&
    box.top >= bounds.top &&
    box.bottom <= bounds.bottom
  );
}

// Returns 1 or -1 for the side of the segment's line on which the position lies, or 0 if on the line.
function getOrientation([start, end], { x, y }) {
  return Math.sign((end.x - start.x) * (y - start.y) - (end.y - start.y) * (x - start.x));
}

function segmentsIntersect(a, b) {
  return (
    getOrientation(a, b[0]) !== getOrientation(a, b[1]) &&
    getOrientation(b, a[0]) !== getOrientation(b, a[1])
  );
}

// Tests only the diagonals of the box.
function segmentIntersectsBox(segment, { left, right, top, bottom }) {
  return (
    segmentsIntersect(segment, [
      { x: left, y: top },
      { x: right, y: bottom },
    ]) ||
    segmentsIntersect(segment, [
      { x: left, y: bottom },
      { x: right, y: top },
    ])
  );
}

// Returns the label's `box`, its `leader` segment, and the `cost` before any collisions.
function createPlacement({ label, x, y }, leaderLengthEm, angle, em) {
  const dx = Math.cos(angle);
  const dy = Math.sin(angle);
  const getPositionAt = (distanceEm) => ({
    x: x + dx * distanceEm * em,
    y: y + dy * distanceEm * em,
  });
  const leaderEnd = getPositionAt(leaderLengthEm);
  const width = (0.55 * label.length + 0.4) * em; // estimated, since measuring would force a layout
  const height = 1.1 * em;

  // A vertical leader ends at the top or bottom edge of the box, and any other leader at a side.
  // Each offset is that of the box's center from the leader's end, in half sizes of the box.
  const isVertical = Math.abs(dx) < 0.1;
  const offsetX = isVertical ? 0 : Math.sign(dx);
  const offsetY = isVertical ? dy : 0;
  const left = leaderEnd.x + ((offsetX - 1) * width) / 2;
  const top = leaderEnd.y + ((offsetY - 1) * height) / 2;
  return {
    leader: [getPositionAt(0.6), leaderEnd],
    box: { left, right: left + width, top, bottom: top + height },
    // The cheapest leader is short, horizontal, and points to the right.
    cost: leaderLengthEm + 0.3 * Math.abs(dy) + 0.1 * (1 - dx),
  };
}

function computeCollisionCost(point, { leader, box }, allPoints, bounds) {
  let cost = isInside(box, bounds) ? 0 : OUT_OF_BOUNDS_COST;
  for (const other of allPoints) {
    if (boxesOverlap(box, other.markerBox)) cost += OVERLAP_COST;
    if (other === point) continue;
    if (segmentIntersectsBox(leader, other.markerBox)) cost += LEADER_THROUGH_BOX_COST;
    if (!other.labelBox) continue;
    if (boxesOverlap(box, other.labelBox)) cost += OVERLAP_COST;
    if (segmentsIntersect(leader, other.leader)) cost += LEADER_CROSSING_COST;
    if (segmentIntersectsBox(leader, other.labelBox)) cost += LEADER_THROUGH_BOX_COST;
    if (segmentIntersectsBox(other.leader, box)) cost += LEADER_THROUGH_BOX_COST;
  }
  return cost;
}

// Sets the `labelBox` and `leader` of `point` to the cheapest placement, given the other labels.
function placeLabel(point, allPoints, bounds, em) {
  let minCost = Infinity;
  for (const leaderLengthEm of LEADER_LENGTHS_EM) {
    if (leaderLengthEm >= minCost) break; // a placement costs at least its leader's length
    for (const angle of LEADER_ANGLES) {
      const placement = createPlacement(point, leaderLengthEm, angle, em);
      const cost = placement.cost + computeCollisionCost(point, placement, allPoints, bounds);
      if (cost < minCost) {
        minCost = cost;
        point.labelBox = placement.box;
        point.leader = placement.leader;
      }
    }
  }
}

// Returns a copy of each `{ label, x, y }` in `points`, with a `labelBox` and a `leader` added.
// A point without a label gets neither, and is only an obstacle for the other labels.
export function placeLabels(points, bounds, em) {
  const allPoints = points.map((point) => ({
    ...point,
    markerBox: createSquareBox(point, 0.55 * em),
  }));
  // Long labels are the hardest to fit, so they go first. Later passes refine each placement.
  const labeledPoints = allPoints
    .filter(({ label }) => label)
    .toSorted((a, b) => b.label.length - a.label.length);
  for (let pass = 0; pass < PASS_COUNT; pass++) {
    for (const point of labeledPoints) placeLabel(point, allPoints, bounds, em);
  }
  return allPoints;
}
