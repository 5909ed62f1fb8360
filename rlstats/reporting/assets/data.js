// The data that Python put into the page, and small helpers. The scripts are joined into one module.

const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("page").textContent);

/** Make an element. Children that are strings become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const grouped = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

function short(value, digits = 4) {
  if (value === null || !Number.isFinite(value)) return "NaN";
  const size = Math.abs(value);
  return size >= 1e6 || (size && size < 1e-4) ? value.toExponential(2) : String(+value.toPrecision(digits));
}

// An episode's steps keep their original numbers, from `start` up to but excluding `stop`.
const episodes = page.episodes.map(([number, name, key, start, length, total], row) => ({
  row, number, name, key, start, stop: start + length, length, total,
  rank: Infinity, reasons: [], signs: [], isPlotted: byId(`detail-${row}`) !== null,
}));
const byNumber = new Map(episodes.map((episode) => [episode.number, episode]));
page.suspects.forEach(({ episode, reasons, signs }, rank) => {
  Object.assign(byNumber.get(episode), { rank, reasons, signs });
});
const isSuspect = (episode) => episode.rank < Infinity;

/** Return an episode's curves and frames. They are parsed only now, so that a large page opens quickly. */
function detailOf(episode) {
  return episode.isPlotted ? JSON.parse(byId(`detail-${episode.row}`).textContent) : { curves: [], films: [] };
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

/** Undo `packed` of curves.py. A value that was not finite becomes null. */
function unpack([low, high, base64]) {
  const unit = high / 65534 - low / 65534;
  return Array.from(new Uint16Array(bytesOf(base64).buffer), (level) =>
    level === 65535 ? null : low + level * unit);
}

/** Show the frame of a film that was taken last at this many steps into its episode. Return its number. */
function showFrame(screen, film, steps) {
  const frame = Math.floor(steps / film.stride);
  screen.style.backgroundPositionY = `${(100 * Math.min(frame, film.frames - 1)) / Math.max(film.frames - 1, 1)}%`;
  screen.style.opacity = steps < film.steps ? 1 : 0.15;
  return frame;
}

/** Give a film to an element of the class `frame`, or to all such elements within it. */
function loadFilm(screen, film) {
  screen.style.setProperty("--strip", `url(data:image/webp;base64,${film.strip})`);
  screen.style.setProperty("--frames", film.frames);
  screen.style.setProperty("--aspect", film.aspect);
}

// Browsers may refuse storage to a local file. The page then works all the same, and forgets on reloading.
function recall(key) {
  try {
    return JSON.parse(localStorage.getItem(`rlstats-${key}`));
  } catch {
    return null;
  }
}

function remember(key, value) {
  try {
    localStorage.setItem(`rlstats-${key}`, JSON.stringify(value));
  } catch {}
}
