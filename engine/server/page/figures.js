// The three figures of one model, drawn afresh from each snapshot.
const [INK, QUIET, GREY, IDLE, PALE] = ["ink", "quiet", "grey", "idle", "pale"].map((name) => `var(--${name})`);
const colour = (number) => `var(--c${number % 8})`;
const paint = (holder) => ({ free: PALE, idle: IDLE, shared: INK })[holder] ?? colour(holder);

// Empty a figure, and give a function that adds shapes to it.
function sheet(id, height, note) {
  const svg = byId(id);
  svg.replaceChildren();
  svg.style.height = `${height}px`;
  byId(`${id}-note`).textContent = note;
  return (tag, attributes, text = "") => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
  };
}

function drawBatch({ rows, stats, budget }) {
  const pitch = Math.max(1, Math.min(22, Math.floor(264 / rows.length)));
  const labelled = pitch >= 12;
  const spent = rows.reduce((sum, row) => sum + row.step, 0);
  const some = rows.length < stats.running ? ` The first ${rows.length} are shown.` : "";
  const note = rows.length ? `This step computes ${counted(spent, "token")}, of a budget of ${budget}.${some}` : "Nothing is running.";
  const draw = sheet("batch", Math.max(4 * 22, rows.length * pitch), `A bar for each request. ${note}`);
  const [left, right] = labelled ? [14 + 7 * String(rows.at(-1)?.number).length, 84] : [0, 0];
  const longest = Math.max(64, ...rows.map((row) => row.prompt + row.output));
  const scale = (byId("batch").clientWidth - left - right) / 2 ** (Math.ceil(2 * Math.log2(longest)) / 2);
  rows.forEach(({ number, prompt, cached, computed, output, step }, line) => {
    const [y, height] = [line * pitch, pitch > 2 ? Math.floor(0.8 * pitch) : pitch];
    const bar = (from, to, fill, opacity = 1) =>
      to > from && draw("rect", { x: left + from * scale, y, width: (to - from) * scale, height, fill, opacity });
    bar(0, Math.min(cached, computed), IDLE);
    bar(cached, Math.min(computed, prompt), colour(number), 0.6);
    bar(prompt, prompt + output, colour(number));
    bar(computed, prompt, PALE);
    if (!labelled) return;
    const doing = !step ? "" : computed <= prompt || step > 1 ? `prefill ${step}` : `${output} out`;
    draw("text", { x: 0, y: y + height / 2, fill: INK }, `#${number}`);
    draw("text", { x: left + (prompt + output) * scale + 6, y: y + height / 2, fill: QUIET }, doing);
  });
}

function drawPages({ pages: { cells: all, per_cell }, stats, page_tokens }) {
  // The lowest pages are used first. While only a few are, draw fewer and larger squares.
  const few = all.slice(128).every((holder) => holder === "free");
  const cells = few ? all.slice(0, 128) : all;
  const width = byId("pages").clientWidth;
  const columns = (width < 520 ? 32 : 64) / (few ? 2 : 1);
  const pitch = Math.min(few ? 26 : 13, width / columns);
  const unit = per_cell > 1 ? `A square stands for ${per_cell} pages` : "A square is a page";
  const shown = cells.length * per_cell < stats.pages_total ? ` The first ${(cells.length * per_cell).toLocaleString("en")} are shown.` : "";
  const held = `Requests hold ${stats.pages_used.toLocaleString("en")} of ${stats.pages_total.toLocaleString("en")}.`;
  const draw = sheet("pages", Math.ceil(cells.length / columns) * pitch, `${unit} of ${page_tokens} tokens. ${held}${shown}`);
  cells.forEach((holder, index) => {
    const [x, y] = [(index % columns) * pitch, Math.floor(index / columns) * pitch];
    draw("rect", { x, y, width: pitch - 1.5, height: pitch - 1.5, rx: 1, fill: paint(holder) });
  });
}

function drawTree({ tree }) {
  if (!tree) return sheet("tree", 0, "Prefix caching is off.");
  // A parent comes before its children, and its first child continues its line.
  let lines = 0;
  const boxes = [];
  tree.branches.forEach((branch, index) => {
    const parent = boxes[branch.parent] ?? { end: 0, line: 0 };
    const line = branch.parent === index - 1 ? parent.line : ++lines;
    boxes.push({ ...branch, line, from: parent.line, start: parent.end, end: parent.end + 2 + Math.log2(branch.pages) });
  });
  const about = boxes.length ? "A box is a run of full pages. Requests that begin alike share a path." : "It is empty.";
  const pitch = lines < 8 ? 26 : 19;
  const draw = sheet("tree", (lines + 1) * pitch, about + (tree.whole ? "" : " Only a recent part is shown."));
  const scale = Math.min(40, (byId("tree").clientWidth - 10) / Math.max(1, ...boxes.map((box) => box.end)));
  const gap = Math.min(14, scale);
  const middle = (line) => (line + 0.5) * pitch;
  for (const { start, from, line } of boxes) {
    const d = `M${8 + start * scale},${middle(from)} h${gap / 2} V${middle(line)} h${gap / 2}`;
    draw("path", { d, fill: "none", stroke: GREY });
  }
  draw("circle", { cx: 4, cy: middle(0), r: 4, fill: INK });
  for (const { start, end, line, pages, users, holder } of boxes) {
    const [x, width] = [8 + start * scale + gap, (end - start) * scale - gap];
    draw("rect", { x, y: line * pitch + 2, width, height: pitch - 4, rx: 3, fill: paint(holder) });
    const who = { idle: "", shared: `, ${counted(users, "user")}` }[holder] ?? `, #${holder}`;
    const label = [counted(pages, "page") + who, counted(pages, "page"), `${pages}`].find((text) => 6.6 * text.length < width);
    const fill = holder === "idle" ? INK : "white";
    draw("text", { x: x + width / 2, y: middle(line), "text-anchor": "middle", fill }, label);
  }
}

let recent = []; // the snapshots of the last two seconds or so

function drawAll() {
  const [first, last] = [recent[0], recent.at(-1)];
  if (!last) return;
  drawLanes(last);
  byId("core").hidden = !last.stats; // in a pool, the chosen model may be on no engine
  if (!last.stats) return;
  const rate = (last.stats.generated_tokens - first.stats.generated_tokens) / (last.time - first.time) || 0;
  for (const name of ["running", "waiting", "preemptions"]) byId(name).textContent = last.stats[name].toLocaleString("en");
  byId("rate").textContent = Math.round(rate).toLocaleString("en");
  byId("model").textContent = last.model;
  for (const figure of [drawBatch, drawPages, drawTree]) figure(last);
}

// One request at a time, and none while nobody can see the answer.
async function watch() {
  if (!document.hidden && byId("unlock").hidden) {
    try {
      const now = await (await request(chosen() ? `snapshot?${new URLSearchParams({ model: chosen() })}` : "snapshot")).json();
      offer(now.pool?.models ?? []);
      if (!(now.time >= recent.at(-1)?.time) || now.model !== recent.at(-1).model) recent = []; // a restart, or another model
      recent = [...recent.filter((old) => old === recent.at(-1) || now.time - old.time < 2), now];
      byId("status").textContent = "";
      drawAll();
    } catch (error) {
      recent = [];
      byId("status").textContent = error.message;
    }
    byId("figures").classList.toggle("stale", !recent.length);
  }
  setTimeout(watch, 200);
}

addEventListener("resize", drawAll);
watch();
