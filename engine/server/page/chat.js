// The conversation. Whatever a person or the model wrote enters the page as a text node, and never as HTML.
const log = byId("log");
const messages = [];
let stopper = null; // set while replies are under way

const GUIDE =
  "You are a guide in a museum of natural history, and visitors of every age bring you their questions. " +
  "Answer each in a few plain sentences. Give the most important fact first, and then one detail that the visitor " +
  "is likely to remember. If you do not know the answer, say so. Never use a technical word without explaining it.";
// A browser opens six connections to a server at most, and the figures need one.
const QUESTIONS = [
  "Why is the sea salty?",
  "How do bees tell each other where the flowers are?",
  "My daughter found a stone with a spiral shell in it, high up on a mountain. How did it get there?",
  "What do whales eat?",
];

// Make a change to the log, and keep its end in view unless the reader has scrolled away. Asking where the log is
// scrolled to lays out all its text, so ask once a frame: tokens can come far faster than that.
let frame = 0;
function change(edit) {
  if (!frame) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    frame = requestAnimationFrame(() => {
      frame = 0;
      if (following) log.scrollTop = log.scrollHeight;
    });
  }
  edit();
}

const part = (tag, className, textContent = "") => Object.assign(document.createElement(tag), { className, textContent });

// Show a question and stream its answer. Gives the answer's text, or null if there was none to keep.
async function answer(question, conversation, options = {}) {
  const [thought, words, reply] = [new Text(), new Text(), part("p", "assistant")];
  reply.append(part("span", "reasoning"), words);
  reply.firstChild.append(thought);
  reply.ariaBusy = "true";
  log.append(part("p", "user", question), reply);
  log.scrollTop = log.scrollHeight;
  const body = { model: chosen(), messages: conversation, stream: true, stream_options: { include_usage: true }, ...options };
  let ending = "";
  try {
    const stream = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: stopper.signal });
    for await (const { choices, usage } of events(stream)) {
      change(() => {
        for (const { delta, finish_reason } of choices) {
          thought.appendData(delta.reasoning ?? delta.reasoning_content ?? "");
          words.appendData(delta.content ?? "");
          if (finish_reason === "length") ending = ", which is the limit";
        }
        if (!usage) return;
        const read = `${counted(usage.prompt_tokens, "token")} in, ${usage.prompt_tokens_details.cached_tokens} from the cache`;
        reply.after(part("p", "note", `${read}; ${usage.completion_tokens} out${ending}`));
      });
    }
    return words.textContent;
  } catch (error) {
    const stopped = error.name === "AbortError";
    change(() => reply.after(stopped ? part("p", "note", "Stopped") : part("p", "error", error.message)));
    return (stopped && words.textContent) || null;
  } finally {
    reply.ariaBusy = "false";
  }
}

// Do one thing at a time, with Stop in place of Send meanwhile.
async function alone(work) {
  if (stopper) return;
  const show = (busy) => {
    byId("send").hidden = byId("crowd").disabled = byId("clear").disabled = busy;
    byId("stop").hidden = !busy;
  };
  stopper = new AbortController();
  show(true);
  await work();
  stopper = null;
  show(false);
}

byId("say").onsubmit = (event) => {
  event.preventDefault();
  const box = byId("text");
  if (!box.value.trim()) return;
  alone(async () => {
    const question = { role: "user", content: box.value };
    box.value = "";
    const content = await answer(question.content, [...messages, question]);
    if (content !== null) messages.push(question, { role: "assistant", content });
    else box.value ||= question.content; // so that it can be sent again
  });
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("say").requestSubmit();
};
byId("crowd").onclick = () => {
  // The shared opening is part of the user's turn, because some chat templates refuse a system message.
  const ask = (question) => answer(question, [{ role: "user", content: `${GUIDE}\n\n${question}` }], { max_tokens: 128 });
  alone(() => Promise.all(QUESTIONS.map(ask)));
};
byId("stop").onclick = () => stopper?.abort();
byId("clear").onclick = () => {
  messages.length = 0;
  log.replaceChildren(byId("hint"));
};
