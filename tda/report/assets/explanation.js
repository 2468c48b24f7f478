const getElement = (id) => document.getElementById(id);
const { thresholds, windows } = JSON.parse(getElement("figures")?.textContent ?? "{}");
const RADIUS = 172;
const TICKS = [0, 0.025, 0.1, 0.25, 0.5, 1];

// The head that is drawn. Cell (i, j) of `levels` is the number of thresholds that the weight from i to j reaches.
let head;

const getWeight = (level) => thresholds[level - 1] ?? 0;
const getEdgeLevel = (i, j) => Math.max(head.levels[i * head.n + j], head.levels[j * head.n + i]);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function updateSelection(event) {
  const selectedWindow = document.querySelector("[name=window]:checked").value;
  const getSelectedPart = (number) => document.querySelector(`[name=part${number}]:checked`).value;
  const part = event?.target.name.startsWith("part") ? event.target.value : getSelectedPart(selectedWindow);
  for (const element of document.querySelectorAll(".parts input")) element.checked = element.value === part;
  for (const element of document.querySelectorAll("[data-window]")) element.hidden = element.dataset.window !== selectedWindow;
  for (const element of document.querySelectorAll("[data-part]")) element.hidden = element.dataset.part !== part;
  if (!windows) return;
  const { tokens, heads } = windows[selectedWindow];
  getElement("figure").hidden = !heads[part];
  if (!heads[part]) return;
  const levels = Uint8Array.from(atob(heads[part].levels), (character) => character.charCodeAt(0));
  head = { ...heads[part], levels, tokens, n: tokens.length };
  getElement("figure-title").textContent = `${part}: its attention in window ${selectedWindow}`;
  getElement("token").max = tokens.length - 1;
  getElement("tokens").replaceChildren(...tokens.flatMap((token, index) => {
    const isSubword = /^##./.test(token);
    const span = Object.assign(document.createElement("span"), { textContent: token.slice(isSubword ? 2 : 0) });
    span.addEventListener("click", () => selectToken(index));
    return isSubword ? [span] : [" ", span];
  }));
  drawFigures();
}

function selectToken(token) {
  getElement("token").value = token;
  drawFigures();
}

function drawFigures() {
  if (getElement("figure").hidden) return;
  const minLevel = getElement("threshold").valueAsNumber + 1;
  const token = getElement("token").valueAsNumber;
  getElement("threshold-value").textContent = getElement("threshold").ariaValueText = getWeight(minLevel);
  getElement("selected-token").textContent = getElement("token").ariaValueText = head.tokens[token];
  drawMap(minLevel, token);
  drawGraphs(minLevel, token);
  drawBarcode(getWeight(minLevel));
  drawTokens(token);
}

function drawMap(minLevel, token) {
  const canvas = Object.assign(getElement("map"), { width: head.n, height: head.n });
  const context = canvas.getContext("2d");
  const image = context.createImageData(head.n, head.n);
  const colour = getComputedStyle(canvas).color.match(/\d+/g).slice(0, 3);
  let edgeCount = 0;
  head.levels.forEach((level, cell) => {
    const intensity = Math.sqrt(getWeight(level));
    edgeCount += level >= minLevel;
    image.data.set(level >= minLevel ? [...colour, 110 + 145 * intensity] : [128, 138, 152, 230 * intensity], 4 * cell);
  });
  context.putImageData(image, 0, 0);
  Object.assign(getElement("row").style, { top: `${(100 * token) / head.n}%`, height: `${100 / head.n}%` });
  getElement("map-summary").textContent = `${formatCount(edgeCount, "edge")} at or above the threshold, in colour.`;
}

function drawGraphs(minLevel, token) {
  const edges = [];
  for (let i = 0; i < head.n; i++) for (let j = i; j < head.n; j++) if (getEdgeLevel(i, j) >= minLevel) edges.push([i, j]);
  const treeEdgeCount = head.tree.filter(([i, j]) => getEdgeLevel(i, j) >= minLevel).length;
  // Above any threshold, a maximum spanning tree spans each component.
  const componentCount = head.n - treeEdgeCount;
  getElement("graph-summary").textContent = `${formatCount(componentCount, "component")} and ${formatCount(edges.length - treeEdgeCount, "cycle")}.`;
  getElement("tree-summary").textContent = `${treeEdgeCount} of its ${formatCount(head.n - 1, "edge")} at or above the threshold.`;
  drawRing(getElement("graph"), edges, minLevel, token);
  drawRing(getElement("tree"), head.tree, minLevel, token);
}

function getPoint(index, radius = RADIUS) {
  const angle = (2 * Math.PI * index) / head.n;
  return `${(radius * Math.sin(angle)).toFixed(1)} ${(-radius * Math.cos(angle)).toFixed(1)}`;
}

function getArcPath(i, j) {
  if (i === j) return `M${getPoint(i)}C${getPoint(i - head.n / 70, RADIUS - 16)} ${getPoint(i + head.n / 70, RADIUS - 16)} ${getPoint(i)}`;
  const distance = Math.min(Math.abs(j - i), head.n - Math.abs(j - i));
  const middle = (i + j + (distance < Math.abs(j - i) ? head.n : 0)) / 2;
  return `M${getPoint(i)}Q${getPoint(middle, RADIUS * Math.max(0.9 - (3 * distance) / head.n, 0))} ${getPoint(j)}`;
}

function drawRing(svg, edges, minLevel, token) {
  const paths = { "below-threshold": "", faint: "", medium: "", strong: "", selected: "" };
  for (const [i, j] of edges) {
    const weight = getWeight(getEdgeLevel(i, j));
    const className = weight >= 0.5 ? "strong" : weight >= 0.15 ? "medium" : "faint";
    paths[getEdgeLevel(i, j) < minLevel ? "below-threshold" : i === token || j === token ? "selected" : className] += getArcPath(i, j);
  }
  paths.nodes = head.tokens.map((_, index) => `M${getPoint(index)}h0`).join("");
  // If the ring cannot fit every label at a legible size, label every second or third token.
  const labelSpacing = (2 * Math.PI * RADIUS) / head.n;
  const size = Math.max((7.8 * 460) / svg.clientWidth, Math.min(labelSpacing, 12));
  const stride = Math.ceil((0.95 * size) / labelSpacing);
  const labelledIndices = [...head.tokens.keys()].filter((index) => index % stride === 0 && index !== token);
  svg.replaceChildren(
    ...Object.entries(paths).map(([className, d]) => createSvgElement("path", { class: className, d })),
    ...labelledIndices.map((index) => createTokenLabel(index, size, "")),
    createTokenLabel(token, size, "selected"),
  );
}

function createTokenLabel(index, size, className) {
  const left = index > head.n / 2;
  const [characters, maxLength] = [[...head.tokens[index]], Math.floor(88 / size)];
  const name = createSvgElement("text", {
    class: className,
    x: (RADIUS + 5) * (left ? -1 : 1),
    transform: `rotate(${(360 * index) / head.n + (left ? 90 : -90)})`,
    "text-anchor": left ? "end" : "start",
    "font-size": size,
  }, characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}\u2026` : characters.join(""));
  name.addEventListener("click", () => selectToken(index));
  return name;
}

function drawBarcode(threshold) {
  const svg = getElement("barcode");
  const chartSize = svg.clientWidth;
  const bottom = chartSize - 38;
  const getX = (weight) => 6 + (chartSize - 12) * Math.sqrt(weight);
  const isActive = ([birth, death]) => birth >= threshold && death < threshold;
  const bands = [["H0: components", head.h0, 0, 0.58 * bottom], ["H1: cycles", head.h1, 0.58 * bottom + 6, bottom - 4]];
  const bars = bands.flatMap(([title, intervals, top, end]) => {
    const step = Math.min((end - top - 20) / intervals.length, 8);
    const paths = { inactive: "", active: "" };
    intervals.toSorted((a, b) => b[0] - a[0] || b[1] - a[1]).forEach((bar, row) => {
      paths[isActive(bar) ? "active" : "inactive"] += `M${getX(bar[0])} ${top + 20 + (row + 0.5) * step}H${Math.min(getX(bar[1]), getX(bar[0]) - 1)}`;
    });
    return [
      ...Object.entries(paths).map(([className, d]) => createSvgElement("path", { class: className, d, "stroke-width": step < 3 ? step : 0.7 * step })),
      createSvgElement("text", { class: "title", x: 10, y: top + 9 }, intervals.length ? title : `${title} (none)`),
    ];
  });
  svg.replaceChildren(
    createSvgElement("path", { class: "grid", d: TICKS.map((tick) => `M${getX(tick)} 0V${bottom}`).join("") }),
    ...TICKS.map((tick) => createSvgElement("text", { x: getX(tick), y: bottom + 10, "text-anchor": "middle" }, tick)),
    createSvgElement("text", { x: chartSize / 2, y: chartSize - 9, "text-anchor": "middle" }, "threshold, on a square-root scale"),
    createSvgElement("path", { class: "cursor", d: `M${getX(threshold)} 0V${bottom}` }),
    ...bars,
  );
  const [h0Count, h1Count] = [head.h0, head.h1].map((intervals) => intervals.filter(isActive).length);
  getElement("barcode-summary").textContent = `${h0Count} of ${head.h0.length} H0 bars and ${h1Count} of ${head.h1.length} H1 bars cross the threshold.`;
}

function drawTokens(token) {
  const weights = Array.from(head.levels.subarray(token * head.n, (token + 1) * head.n), getWeight);
  [...getElement("tokens").children].forEach((span, index) => {
    span.style.setProperty("--weight", `${55 * Math.sqrt(weights[index])}%`);
    span.classList.toggle("selected", index === token);
  });
  const quoteToken = (index) => `\u201c${head.tokens[index]}\u201d`;
  const topIndices = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 3).filter((index) => weights[index]);
  const targets = topIndices.map((index) => `${quoteToken(index)} (${weights[index]})`).join(", ");
  getElement("targets").textContent = `The shading is the attention of ${quoteToken(token)}, and a click selects another token. `
    + (targets && `Its largest weights, rounded down: ${targets}.`);
}

for (const element of document.querySelectorAll("[type=radio]")) element.addEventListener("change", updateSelection);
if (windows) {
  for (const id of ["threshold", "token"]) getElement(id).addEventListener("input", drawFigures);
  getElement("map").addEventListener("click", ({ offsetY, target }) => selectToken(Math.floor((head.n * offsetY) / target.clientHeight)));
  addEventListener("resize", drawFigures);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFigures);
}
updateSelection();
