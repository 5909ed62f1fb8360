// The views, the keyboard and the theme. An address such as #episodes/12 says what is shown.

const tabs = [...document.querySelectorAll(".top nav a")];
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

function route() {
  const [name, number] = location.hash.split("/");
  const tab = tabs.find((one) => one.hash === name) ?? tabs[0];
  for (const one of tabs) {
    one.ariaCurrent = one === tab ? "page" : null;
    document.querySelector(one.hash).hidden = one !== tab;
  }
  if (tab.hash === "#distributions") showDistributions();
  if (tab.hash !== "#episodes") return pause();
  byId("episodes").classList.toggle("opened", number !== undefined);
  showEpisode(byNumber.get(Number(number)) ?? shown ?? listed[0] ?? episodes[0]);
  scrollToShown();
}

function press(id) {
  if (byId(id).checkVisibility()) byId(id).click();
}

function stepBy(steps) {
  pause();
  moveCursor(currentStep() + steps);
}

const KEYS = {
  "?": () => byId("keys").showModal(),
  "/": () => {
    location.hash = "episodes";
    route();
    byId("search").select();
  },
  ...Object.fromEntries(tabs.map((tab, index) => [index + 1, () => tab.click()])),
};
const EPISODE_KEYS = {
  arrowup: () => moveInTable(-1),
  k: () => moveInTable(-1),
  arrowdown: () => moveInTable(1),
  j: () => moveInTable(1),
  arrowleft: ({ shiftKey }) => stepBy(shiftKey ? -10 : -1),
  arrowright: ({ shiftKey }) => stepBy(shiftKey ? 10 : 1),
  home: () => stepBy(-Infinity),
  end: () => stepBy(Infinity),
  " ": () => press("play"),
  x: () => press("drop"),
  i: () => press("start-here"),
  o: () => press("end-here"),
  t: () => press("trim"),
  u: () => press("keep-all"),
};

document.onkeydown = (event) => {
  const { target } = event;
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || byId("keys").open) return;
  if (target.matches("[type=search], [type=number]")) {
    if (key === "enter" || key === "escape") target.blur();
    if (key === "enter" && target.type === "search") moveInTable(-Infinity);
    return;
  }
  // A control that the reader has tabbed to keeps the keys that work it.
  if (key === " " && target.matches("button, [type=checkbox]")) return;
  if (/^arrow(left|right)/.test(key) && target.type === "radio") return;
  const action = KEYS[key] ?? (byId("episodes").hidden ? undefined : EPISODE_KEYS[key]);
  if (!action) return;
  event.preventDefault();
  action(event);
};

// A button that was clicked does not keep the focus, so that Space goes on meaning play.
byId("episodes").onmousedown = (event) => event.target.closest("button") && event.preventDefault();

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
  redrawFigures();
}

byId("theme").onclick = () => {
  const theme = document.documentElement.dataset.theme ?? (darkScheme.matches ? "dark" : "light");
  const other = theme === "dark" ? "light" : "dark";
  remember("theme", other);
  setTheme(other);
};
byId("show-keys").onclick = KEYS["?"];
darkScheme.onchange = onresize = redrawFigures;
onhashchange = route;

for (const screen of document.querySelectorAll(".suspects .frame")) {
  const episode = byNumber.get(Number(screen.dataset.episode));
  const film = detailOf(episode).films.find((one) => !one.problem);
  if (!film) continue;
  loadFilm(screen, film);
  showFrame(screen, film, film.steps / 2);
  screen.hidden = false;
}
document.body.classList.toggle("unmarkable", !page.hasEpisodes);
setTheme(recall("theme"));
listEpisodes();
drawCleanUp();
route();
document.body.dataset.ready = "";
