// One episode: why it is a suspect, its cameras, and its curves against the band of the others.

const LEAST_DRAG = 5; // In pixels. A shorter drag is a click.
let shown = null;
let cursor = 0;
let hovered = null; // The step under the mouse, which stands in for the cursor until the mouse leaves.
let followers = []; // Functions that show a step.
let playing = null;

const shareOf = (step) => `${(100 * (step - shown.start)) / Math.max(shown.length - 1, 1)}%`;

function showEpisode(episode) {
  if (episode === shown) return;
  const { curves, films } = detailOf(episode);
  // Arrays that belong to no episode may differ in length, and the longest must fit.
  if (!page.hasEpisodes) episode.stop = episode.length = Math.max(episode.length, ...curves.map((own) => own.steps ?? 0));
  pause();
  shown = episode;
  hovered = null;
  followers = [];
  cursor = clamp(episode.signs.flatMap((sign) => sign.steps)[0]?.[0] ?? 0, episode.start, episode.stop - 1);
  const facts = [episode.name, counted(episode.length, page.hasEpisodes ? "step" : "row")];
  if (hasReturns) facts.push(`return ${short(episode.total)}`);
  byId("episode-title").textContent = page.hasEpisodes ? `Episode ${episode.number}` : "Rows as stored";
  byId("episode-facts").textContent = facts.filter(Boolean).join(" · ");
  byId("signs").replaceChildren(...episode.signs.map(signItem));
  byId("timeline-flags").replaceChildren(...flagsOf(episode.signs));
  Object.assign(byId("cursor"), { min: episode.start, max: episode.stop - 1 });
  byId("trim").hidden = !movingSteps();

  byId("no-detail").hidden = episode.isPlotted;
  byId("legend").hidden = !episode.isPlotted;
  byId("detail-option").textContent = `--episodes ${page.cleanUp.preamble.join("")}${episode.key}`;
  byId("cameras").replaceChildren(...films.map(cameraFigure));
  drawFilmstrip(films.find((film) => !film.problem));
  removeFigures(byId("plots"));
  byId("plots").append(...curves.map((own, index) => signalSection(page.signals[index], own)));
  drawMarks();
  drawCursor();
}

function signItem({ reason, detail, steps }) {
  const jumps = steps.slice(0, 4).map(([start, stop]) =>
    element("button", { onclick: () => moveCursor(start) }, stop - start > 1 ? `steps ${start}:${stop}` : `step ${start}`));
  return element("li", {}, element("span", { className: "chip warning" }, reason), element("span", {}, detail, ...jumps));
}

function flagsOf(signs) {
  return signs.flatMap((sign) => sign.steps).map(([start, stop]) => {
    const [left, right] = [start - 0.5, stop - 0.5].map((step) => shareOf(clamp(step, shown.start, shown.stop - 1)));
    return element("i", { className: "flag", style: `left: ${left}; right: calc(100% - ${right})` });
  });
}

function cameraFigure(film) {
  const caption = element("figcaption", { title: film.name });
  const name = film.name.split(/[./]/).pop();
  if (film.problem) {
    caption.textContent = name;
    return element("figure", {}, element("div", { className: "card muted" }, film.problem), caption);
  }
  const screen = element("div", { className: "frame", role: "img", ariaLabel: film.name });
  loadFilm(screen, film);
  followers.push((step) => {
    const taken = shown.start + showFrame(screen, film, step - shown.start) * film.stride;
    caption.textContent = `${name} · ${step - shown.start < film.steps ? `step ${taken}` : "no frame"}`;
  });
  return element("figure", {}, screen, caption);
}

function drawFilmstrip(film) {
  const strip = byId("filmstrip");
  strip.replaceChildren();
  if (!film) return;
  loadFilm(strip, film);
  const add = () => strip.appendChild(element("div", { className: "frame" }));
  const screens = [add()]; // With a frame in it, the strip has its full height.
  const fitting = Math.min(Math.round(strip.clientWidth / strip.clientHeight / film.aspect), 40);
  while (screens.length < fitting) screens.push(add());
  screens.forEach((screen, i) => showFrame(screen, film, ((i + 0.5) / screens.length) * shown.length));
}

function signalSection(signal, own) {
  if (own.problem) return section(signal.name, own.problem, [], null);
  const remarks = [signal.role];
  if (isStretched(signal)) remarks.push("the others are stretched to this length");
  if (own.order.length > MANY_COLUMNS) remarks.push("the most unusual columns come first");
  return section(signal.name, remarks.join(" · "), own.order, (column) => curvePanel(signal, own, column));
}

/** Return so many numbers, evenly spaced from `first` to `last`. */
function spaced(first, last, count) {
  return Array.from({ length: count }, (_, i) => first + ((last - first) * i) / Math.max(count - 1, 1));
}

// An episode of half the usual length has not done the whole task quickly, so the band is not squeezed into it.
const isStretched = (signal) => signal.isByProgress && shown.length > signal.bandSteps / 2;

function bandTraces(signal, column) {
  const [low, median, high] = signal.band.map((level) => unpack(level[column]));
  const x = spaced(shown.start, shown.start + (isStretched(signal) ? shown.length : signal.bandSteps) - 1, low.length);
  return [
    line(x, low, "transparent", 0),
    line(x, high, "transparent", 0, { fill: "tonexty", fillcolor: colour("band") }),
    line(x, median, colour("median"), 1),
  ];
}

function curvePanel(signal, own, column) {
  const signs = shown.signs.filter(({ field, columns }) =>
    !page.signals.some(({ name }) => name === field) || (field === signal.name && (!columns.length || columns.includes(column))));
  const values = unpack(own.columns[column]);
  const steps = spaced(shown.start, shown.start + own.steps - 1, values.length);
  const isFlagged = signs.some(({ field, columns }) => field === signal.name && (columns.length || signal.labels.length === 1));
  const { root, canvas, value } = panel(signal.labels[column], isFlagged, () => ({
    traces: [
      ...bandTraces(signal, column),
      line(steps, values, colour(signal.role), 1.6, values.length < 20 && { mode: "lines+markers" }),
    ],
    xaxis: { range: [shown.start, shown.start + Math.max(shown.length - 1, 1)], tickformat: ",d", ...(shown.length < 12 && { dtick: 1 }) },
  }));
  const inset = `inset: ${MARGIN.t}px ${MARGIN.r}px ${MARGIN.b}px ${MARGIN.l}px`;
  canvas.append(followPointer(element("div", { className: "overlay", style: inset }, ...flagsOf(signs))));

  // A value is shown with no more decimals than its packing has kept.
  const [low, high] = own.columns[column];
  const decimals = high > low ? clamp(Math.floor(-Math.log10((high - low) / 65534)), 0, 100) : 100;
  followers.push((step) => {
    const found = values[Math.round(((step - shown.start) * (values.length - 1)) / Math.max(own.steps - 1, 1))];
    const text = found === null ? "not finite" : `${values.length < own.steps ? "≈ " : ""}${short(+found?.toFixed(decimals))}`;
    value.textContent = step - shown.start < own.steps ? text : "no value";
  });
  return root;
}

/** Let the mouse look at a step, choose it with a click, and keep a range with a drag. A finger only scrubs. */
function followPointer(overlay) {
  let pressed = null;
  const stepAt = ({ clientX }) => {
    const { left, width } = overlay.getBoundingClientRect();
    return shown.start + Math.round(clamp((clientX - left) / width, 0, 1) * (shown.length - 1));
  };
  const dragged = (event) => {
    const isDrag = pressed && page.hasEpisodes && event.pointerType === "mouse" && Math.abs(event.clientX - pressed.clientX) >= LEAST_DRAG;
    return isDrag ? [Math.min(stepAt(pressed), stepAt(event)), Math.max(stepAt(pressed), stepAt(event)) + 1] : null;
  };
  overlay.onpointerdown = (event) => {
    if (event.button) return;
    pressed = event;
    overlay.setPointerCapture(event.pointerId);
  };
  overlay.onpointermove = (event) => {
    hovered = stepAt(event);
    drawCursor();
    if (pressed) drawMarks(dragged(event) ?? undefined);
  };
  overlay.onpointerup = (event) => {
    if (dragged(event)) keep(shown, ...dragged(event));
    if (pressed) moveCursor(stepAt(event));
    pressed = null;
  };
  overlay.onpointerleave = () => {
    pressed = hovered = null;
    drawCursor();
  };
  return overlay;
}

const currentStep = () => hovered ?? cursor;

function moveCursor(step) {
  hovered = null;
  cursor = clamp(step, shown.start, shown.stop - 1);
  drawCursor();
}

function drawCursor() {
  if (!shown) return;
  const step = currentStep();
  byId("detail").style.setProperty("--cursor", shareOf(step));
  byId("cursor").value = step;
  byId("clock").textContent = `Step ${grouped(step)}${page.fps ? ` · ${(step / page.fps).toFixed(2)} s` : ""}`;
  for (const follow of followers) follow(step);
}

function drawMarks(range = shown && keptSteps(shown)) {
  if (!shown) return;
  const [start, stop] = range;
  const isDropped = dropped.has(shown.row);
  byId("detail").style.setProperty("--start", shareOf(start - 0.5));
  byId("detail").style.setProperty("--stop", shareOf(stop - 0.5));
  Object.assign(byId("keep-start"), { value: start, min: shown.start, max: shown.stop - 1 });
  Object.assign(byId("keep-stop"), { value: stop, min: shown.start + 1, max: shown.stop });
  Object.assign(byId("drop"), { ariaPressed: isDropped, textContent: isDropped ? "Dropped" : "Drop" });
  byId("keep-all").disabled = !kept.has(shown.row);
}

/** Return the steps between the idle start and end that the check found, or null if it found neither. */
function movingSteps() {
  const idle = shown.signs.filter((sign) => sign.reason.startsWith("idle")).flatMap((sign) => sign.steps);
  const start = idle.find(([first]) => first <= shown.start)?.[1] ?? shown.start;
  const stop = idle.find(([, end]) => end >= shown.stop)?.[0] ?? shown.stop;
  return start < stop && stop - start < shown.length ? [start, stop] : null;
}

function play() {
  const first = cursor < shown.stop - 1 ? cursor : shown.start;
  const rate = page.fps ?? Math.max(shown.length / 10, 10); // Without a known rate, it takes ten seconds.
  const began = performance.now();
  byId("play").textContent = "Pause";
  playing = setInterval(() => {
    moveCursor(first + Math.floor(((performance.now() - began) / 1000) * rate));
    if (cursor === shown.stop - 1) pause();
  }, 30);
}

function pause() {
  clearInterval(playing);
  playing = null;
  byId("play").textContent = "Play";
}

byId("play").onclick = () => (playing ? pause() : play());
byId("cursor").oninput = ({ target }) => {
  pause();
  moveCursor(target.valueAsNumber);
};
byId("drop").onclick = () => setDropped([shown], !dropped.has(shown.row));
// An end that lies on the wrong side of the other one puts that other one back.
byId("start-here").onclick = () => {
  const [, stop] = keptSteps(shown);
  keep(shown, currentStep(), stop > currentStep() ? stop : shown.stop);
};
byId("end-here").onclick = () => {
  const [start] = keptSteps(shown);
  keep(shown, start <= currentStep() ? start : shown.start, currentStep() + 1);
};
byId("keep-start").onchange = byId("keep-stop").onchange = () =>
  keep(shown, byId("keep-start").valueAsNumber || shown.start, byId("keep-stop").valueAsNumber || shown.stop);
byId("trim").onclick = () => keep(shown, ...movingSteps());
byId("keep-all").onclick = () => keep(shown, shown.start, shown.stop);
byId("wide").onchange = ({ target }) => {
  byId("plots").classList.toggle("wide", target.checked);
  redrawFigures();
};
