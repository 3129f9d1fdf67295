// A pool's devices over time, and the choice of a model. A server with one model sends no `pool`, and none of this shows.
const chosen = () => byId("models").value || undefined;

// Offer the models that can be asked for now, and keep the viewer's choice while it is one of them.
function offer(models) {
  const [menu, before] = [byId("models"), chosen()];
  const names = models.filter((model) => model.ready).map((model) => model.name);
  menu.hidden = !names.length;
  if (JSON.stringify(names) === JSON.stringify([...menu.options].map((option) => option.value))) return;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === before)));
}

function drawLanes({ pool }) {
  byId("pool").hidden = !pool;
  byId("model").hidden = Boolean(pool);
  if (!pool) return;
  const { now, seconds, models, lanes } = pool;
  const [left, pitch, ids] = [110, 34, new Map(models.map((model) => [model.name, model.id]))];
  const share = pool.attainment === null ? "" : ` ${(100 * pool.attainment).toFixed(1)}% of all tokens came on time.`;
  const note = `A lane for each engine. A thick bar is a model's turn, and a thin one its weights loading.${share}`;
  const draw = sheet("lanes", lanes.length * pitch + 16, note);
  const width = byId("lanes").clientWidth - left;
  const at = (time) => left + width * Math.max(0, Math.min(1, 1 - (now - time) / seconds));
  lanes.forEach(({ id, role, device, state, spans }, line) => {
    const y = line * pitch;
    draw("text", { x: 0, y: y + 7, fill: INK }, `engine ${id}, ${device}`);
    draw("text", { x: 0, y: y + 21, fill: QUIET }, state === "up" ? role : `${role}, ${state}`);
    draw("rect", { x: left, y, width, height: 20, fill: PALE });
    for (const { kind, model, start, end } of spans) {
      const [x, length, fill] = [at(start), Math.max(1, at(end) - at(start)), colour(ids.get(model) ?? 0)];
      const turn = kind === "turn";
      draw("rect", { class: kind, x, y: turn ? y : y + 22, width: length, height: turn ? 20 : 5, fill });
      if (turn && 6.6 * model.length < length) draw("text", { x: x + length / 2, y: y + 10, "text-anchor": "middle", fill: "white" }, model);
    }
  });
  draw("text", { x: left, y: lanes.length * pitch + 6, fill: QUIET }, `${seconds} s ago`);
  draw("text", { x: left + width, y: lanes.length * pitch + 6, "text-anchor": "end", fill: QUIET }, "now");
  const keys = models.map(({ name, id, state }) => {
    const item = part("li", "", state === "ready" ? name : `${name} (${state})`);
    item.style.setProperty("--key", colour(id));
    return item;
  });
  byId("lanes-legend").replaceChildren(...keys);
}
