// Small plots in grids. Plotly draws each one when it comes into view.

const MARGIN = { l: 46, r: 12, t: 6, b: 22 };
// As in curves.py: of more than so many columns, only the first few are shown unasked.
const MANY_COLUMNS = 48;
const FIRST_COLUMNS = 24;
const figures = new Map(); // From a canvas to the function that returns its traces and layout.
let plotlyLoaded = null;

async function loadPlotly() {
  const zipped = new Blob([bytesOf(byId("plotly").textContent)]).stream();
  const textContent = await new Response(zipped.pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(element("script", { textContent }));
}

// Plotly takes a moment to start. That waits until the page is open, but not until a plot is wanted.
addEventListener("pointermove", () => (plotlyLoaded ??= loadPlotly()), { once: true });

const watcher = new IntersectionObserver(async (entries) => {
  const canvases = entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target);
  if (canvases.length) await (plotlyLoaded ??= loadPlotly());
  for (const canvas of canvases) {
    // Between two plots, the browser gets a turn to answer the reader.
    await new Promise((resolve) => setTimeout(resolve));
    if (figures.has(canvas) && canvas.clientWidth) drawFigure(canvas);
  }
});

function drawFigure(canvas) {
  watcher.unobserve(canvas);
  const { traces, xaxis, yaxis, margin } = figures.get(canvas)();
  const axis = { gridcolor: colour("line"), zeroline: false, nticks: 5, exponentformat: "e", automargin: false };
  const layout = {
    width: canvas.clientWidth, height: canvas.clientHeight, margin: { ...MARGIN, ...margin },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false,
    font: { size: 10, color: colour("muted"), family: getComputedStyle(document.body).fontFamily },
    xaxis: { ...axis, showgrid: false, nticks: Math.ceil(canvas.clientWidth / 55), tickangle: 0, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  Plotly.react(canvas.firstChild, traces, layout, { staticPlot: true });
}

/** Draw every plot again, since its size or the colours have changed. */
function redrawFigures() {
  colours.clear();
  for (const canvas of figures.keys()) watcher.observe(canvas);
}

function removeFigures(container) {
  for (const canvas of container.querySelectorAll(".canvas")) {
    watcher.unobserve(canvas);
    figures.delete(canvas);
    window.Plotly?.purge?.(canvas.firstChild);
  }
  container.replaceChildren();
}

const colours = new Map();

/** Return what a colour of the style sheet is in the present theme. */
function colour(name) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(element("i", { style: `color: var(--${name}, var(--accent))` }));
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return colours.get(name);
}

const line = (x, y, color, width, more) => ({ x, y, mode: "lines", line: { color, width }, ...more });

/** Return a titled plot. Names go into its caption and never to Plotly, which would read markup in them. */
function panel(label, isFlagged, figure) {
  const canvas = element("div", { className: "canvas", role: "img", ariaLabel: `Plot of ${label}` }, element("div"));
  const value = element("span", { className: "value" });
  const caption = element("figcaption", {}, element("b", { title: label }, label), value);
  figures.set(canvas, figure);
  watcher.observe(canvas);
  return { root: element("figure", { className: isFlagged ? "panel warning" : "panel" }, caption, canvas), canvas, value };
}

/** Return a heading and a grid with a panel for each column. Of many columns, the rest come on request. */
function section(title, remark, columns, panelOf) {
  const first = columns.length > MANY_COLUMNS ? FIRST_COLUMNS : columns.length;
  const grid = element("div", { className: "grid" }, ...columns.slice(0, first).map(panelOf));
  const more = element("button", { hidden: columns.length === first }, `Show all ${grouped(columns.length)} columns`);
  more.onclick = () => {
    grid.append(...columns.slice(first).map(panelOf));
    more.remove();
    drawCursor();
  };
  return element("section", {}, element("h2", {}, title, " ", element("small", {}, remark)), grid, more);
}

/** Return the heights of a histogram's bars, which give it an area of 1. */
function densities({ low, high, shares = [] }) {
  const area = (shares.reduce((sum, share) => sum + share, 0) * (high - low)) / shares.length;
  return shares.map((share) => share / area);
}

function histogramTrace(summary, peak, name, opacity) {
  const { low, high, shares, min, max } = summary;
  if (!shares) return line(min === max ? [min, min] : [], [0, 1], colour(name), 3);
  const width = (high - low) / shares.length;
  const x = shares.flatMap((_, bin) => [low + bin * width, low + (bin + 1) * width]);
  const y = densities(summary).flatMap((density) => [density / peak, density / peak]);
  const fillcolor = colour(name).replace("rgb", "rgba").replace(")", `, ${opacity})`);
  return line([low, ...x, high], [0, ...y, 0], colour(name), 1.25, { fill: "toself", fillcolor });
}

function rangeTraces({ min, max, mean, std }, name, y) {
  const traces = [line([min, max], [y, y], colour(name), 1)];
  if (mean === null || std === null) return traces;
  const dot = { mode: "markers", marker: { size: 7, color: colour("card"), line: { color: colour(name), width: 2 } } };
  return [...traces, line([mean - std, mean + std], [y, y], colour(name), 4), { x: [mean], y: [y], ...dot }];
}

function distributionPanel({ label, now, before, hasDrifted }) {
  const peak = Math.max(...densities(now), ...densities(before ?? {}));
  const { root, value } = panel(label, hasDrifted, () => ({
    traces: [
      ...(before ? [histogramTrace(before, peak, "old", 0.12)] : []),
      histogramTrace(now, peak, "accent", 0.3),
      ...rangeTraces(now, "accent", -0.14),
      ...(before ? rangeTraces(before, "old", -0.3) : []),
    ],
    yaxis: { visible: false, range: [before ? -0.4 : -0.24, 1.05] },
    margin: { l: 16, r: 16 },
  }));
  if (now.mean === null) value.textContent = "no finite value";
  else if (before?.mean != null) value.textContent = `mean ${short(before.mean, 3)} → ${short(now.mean, 3)}`;
  else if (now.min === now.max) value.textContent = `always ${short(now.min)}`;
  else value.textContent = `${short(now.mean, 3)} ± ${short(now.std, 3)}`;
  return root;
}

function showDistributions() {
  if (byId("histograms").firstChild) return;
  for (const { title, remark, columns } of page.distributions) {
    // Among many columns, those that have drifted must not hide behind the button.
    if (columns.length > MANY_COLUMNS) columns.sort((a, b) => b.hasDrifted - a.hasDrifted);
    byId("histograms").append(section(title, remark, columns, distributionPanel));
  }
}
